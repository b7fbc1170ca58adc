package org.edgesdk.pipeline

import org.edgesdk.Components
import org.edgesdk.engine.Engine

/** What an enrolment lists, so that the host admits the device only to jobs that it can run. */
internal object Abilities {
    val engines: List<String> = listOf(Engine.NAME)

    private val features = listOf(
        "Privacy.local",
        "Privacy.central",
        "Privacy.ftrl",
        "Privacy.dp_sgd",
        "Privacy.secure_aggregation",
        "Secure.exact_buffers",
        "Upload.float16",
        "Upload.int8",
        "Upload.top_k",
        "Download.float16",
        "Evaluation.holdout",
        "Evaluation.by_content",
        "Evaluation.by_time",
        "Data.columns",
        "Evaluation.private",
        "Job.eligibility",
        "Model.local",
    )

    /** Returns the `component_types` of a device with these [components]: its types, and then its features. */
    fun of(components: Components): List<String> = (BuiltIn.types.keys + components.types.keys + features).toList()
}
