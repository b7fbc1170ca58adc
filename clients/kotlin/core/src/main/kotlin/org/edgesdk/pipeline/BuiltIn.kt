package org.edgesdk.pipeline

import kotlinx.serialization.Serializable
import kotlinx.serialization.json.JsonElement
import kotlinx.serialization.json.JsonObject
import org.edgesdk.Batch
import org.edgesdk.EventHandler
import org.edgesdk.Filter
import org.edgesdk.Payload
import org.edgesdk.TaskContext
import org.edgesdk.TrainingEvent
import org.edgesdk.Transform
import org.edgesdk.bundle.reference
import org.edgesdk.privacy.Guarantee
import org.edgesdk.privacy.Limits
import org.edgesdk.privacy.PrivateLoss
import org.edgesdk.privacy.brief
import org.edgesdk.privacy.fitsIn
import org.edgesdk.privacy.requireWithin
import org.edgesdk.util.decodeJson
import kotlin.math.sqrt
import kotlin.time.DurationUnit
import kotlin.time.TimeSource

/** The component types that every device has. */
internal object BuiltIn {
    const val NOISE = "Filter.DP"

    /** Makes each type from its arguments and the earlier components, or throws an [IllegalArgumentException]. */
    val types: Map<String, (args: JsonObject, earlier: Map<String, Any>) -> Any> = mapOf(
        "Trainer.DLTrainer" to { args, earlier -> decodeJson<TrainerArgs>(args).build(earlier) },
        "Transform.rotate" to { args, _ -> decodeJson<Rotate>(args) },
        "Transform.flip" to { args, _ -> decodeJson<Flip>(args) },
        "Transform.crop" to { args, _ -> decodeJson<Crop>(args) },
        "Transform.normalize" to { args, _ -> decodeJson<Normalize>(args) },
        Tally.TYPE to { args, _ -> decodeJson<Tally>(args) },
        NOISE to { args, _ -> decodeJson<NoiseArgs>(args).build() },
        "Handler.StatsKeeper" to { args, _ -> decodeJson<StatsArgs>(args).build() },
    )
}

/** The settings of `Trainer.DLTrainer`. Its optimizer and its loss are inside the bundle's programs. */
internal data class Trainer(
    val epochs: Int = 1,
    val batchSize: Int = 32,
    val shuffle: Boolean = true,
    val pre: List<Transform> = emptyList(),
    val post: List<Transform> = emptyList(),
) {
    /** Returns the batch as the model gets it. */
    fun prepare(batch: Batch, task: TaskContext): Batch = pre.applyTo(batch, task)

    /** Returns a prepared batch with its predictions, as handlers and metrics see them. */
    fun conclude(batch: Batch, task: TaskContext): Batch = post.applyTo(batch, task)

    private fun List<Transform>.applyTo(batch: Batch, task: TaskContext) = fold(batch) { before, transform ->
        transform.transform(before, task).let { it.copy(predictions = it.predictions ?: before.predictions) }
    }
}

/** `Filter.DP`. It is no [Filter], since the pipeline itself adds the noise, and sees that nothing gets around it. */
internal class LocalNoise(val guarantee: Guarantee.Local) {
    companion object {
        /** Returns the least noise under which so many [releases] cost no more than [epsilon]. */
        fun within(epsilon: Double, delta: Double, releases: Int, clipNorm: Double): LocalNoise {
            requireWithin("epsilon", epsilon, Limits.MAGNITUDE)
            var enough = Guarantee.Local(clipNorm, Limits.MAGNITUDE.endInclusive, delta, releases)
            require(enough.ceiling <= epsilon) { "`epsilon` needs more noise than can be added; raise it" }
            var tooLittle = Limits.MAGNITUDE.start
            repeat(64) {
                val middle = enough.copy(noiseMultiplier = sqrt(tooLittle * enough.noiseMultiplier))
                if (middle.ceiling <= epsilon) enough = middle else tooLittle = middle.noiseMultiplier
            }
            return LocalNoise(enough)
        }
    }
}

/** `Handler.StatsKeeper`, which gathers a task's loss and time as a handler, and attaches them as an out filter. */
internal class StatsKeeper(val privateLoss: PrivateLoss?) : EventHandler, Filter {
    private var measured: Measured? = null

    override fun handle(event: TrainingEvent, task: TaskContext) {
        when (event) {
            TrainingEvent.Started -> measured = Measured(task)
            is TrainingEvent.Stepped -> measured?.count(event)
            TrainingEvent.Finished -> measured?.stop()
        }
    }

    override fun filter(payload: Payload, task: TaskContext) {
        measured?.takeIf { it.task === task }?.let { payload.stats += it.stats }
    }

    private class Measured(val task: TaskContext) {
        private val started = TimeSource.Monotonic.markNow()
        private var seconds = 0.0
        private var steps = 0L
        private var rows = 0L
        private var lossSum = 0.0

        /** With no finite loss, `loss` is NaN, which the gate leaves out. */
        val stats get() = mapOf("seconds" to seconds, "steps" to steps.toDouble(), "loss" to lossSum / rows)

        fun count(event: TrainingEvent.Stepped) {
            if (event.accumulated == 0) steps++
            if (!event.loss.isFinite()) return
            rows += event.batch.rows
            lossSum += event.loss * event.batch.rows
        }

        fun stop() {
            seconds = started.elapsedNow().toDouble(DurationUnit.SECONDS)
        }
    }
}

@Serializable
private class TrainerArgs(
    val epoch: Int,
    val batchSize: Int,
    val shuffle: Boolean,
    val lr: Double,
    val transforms: Transforms,
) {
    @Serializable
    class Transforms(val pre: List<JsonElement>, val post: List<JsonElement>)

    fun build(earlier: Map<String, Any>): Trainer {
        requireWithin("epoch", epoch, 1..100_000)
        requireWithin("batch_size", batchSize, Limits.POSITIVE)
        val (pre, post) = listOf(transforms.pre, transforms.post).map { references ->
            references.map { requireNotNull(earlier[it.reference] as? Transform) { "`transforms` takes transforms" } }
        }
        return Trainer(epoch, batchSize, shuffle, pre, post)
    }
}

@Serializable
private class NoiseArgs(
    val clipNorm: Double,
    val noiseMultiplier: Double,
    val delta: Double,
    val releases: Int,
    val epsilon: Double?,
) {
    fun build(): LocalNoise {
        val guarantee = Guarantee.Local(clipNorm, noiseMultiplier, delta, releases)
        require(epsilon == null || guarantee.ceiling fitsIn epsilon) {
            "its $releases releases cost ${guarantee.ceiling.brief()}, which is over its `epsilon`"
        }
        return LocalNoise(guarantee)
    }
}

@Serializable
private class StatsArgs(val private: Boolean, val maxLoss: Double, val share: Double) {
    fun build() = StatsKeeper(PrivateLoss(maxLoss, share).takeIf { private })
}
