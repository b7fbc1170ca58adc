package org.edgesdk.pipeline

import org.edgesdk.Components
import org.edgesdk.ConfigException
import org.edgesdk.Metric
import org.edgesdk.PrivacyException
import org.edgesdk.PrivacyPolicy
import org.edgesdk.bundle.Bundle
import org.edgesdk.bundle.HoldoutRule
import org.edgesdk.engine.Engine
import org.edgesdk.privacy.Budget
import org.edgesdk.privacy.Guarantee
import org.edgesdk.privacy.Ledger

/**
 * A bundle's plan, built from the app's [components], under its owner's policy and its population's floors.
 *
 * It reads only the manifest, so a job can be turned down before its large files are fetched.
 *
 * @throws ConfigException if the app lacks a type that the job needs, or a component cannot be built.
 * @throws PrivacyException if the plan could not keep its guarantee.
 */
internal class Pipeline(
    val bundle: Bundle,
    val components: Components = Components(),
    policy: PrivacyPolicy? = null,
    floors: List<PrivacyPolicy> = emptyList(),
) {
    private val manifest = bundle.manifest

    val assembly = Assembly(manifest.plan, manifest.privacy, components)

    /** The metrics that the `score` program gives no total for, by name. */
    val ownMetrics: Map<String, Metric> = manifest.metrics
        .filter { spec -> manifest.score?.outputs?.none { it.name == spec.name } == true }
        .associate { it.name to assembly.metric(it) }

    /** The job's guarantee and the app's own, if they have them. An update must be within both. */
    private val limits = listOfNotNull(assembly.guarantee, components.noise?.guarantee)

    /** What protects an update as it leaves, if anything does. If it is noised twice, the greater noise counts. */
    val guarantee: Guarantee? =
        limits.filterIsInstance<Guarantee.Local>().maxByOrNull { it.noiseMultiplier } ?: assembly.guarantee

    /** The guarantee that clips a whole update the hardest, if any clips one. */
    val tightestClip: Guarantee? = limits.filter { it !is Guarantee.DpSgd }.minByOrNull { it.clipNorm }

    private val budget = Budget(guarantee, policy, floors)

    /** Whether reports may give the number of examples, statistics, scores and causes of failure. */
    val isOpen: Boolean = budget.allowsRawStatistics

    /** Whether scores may go into an update. Those that nobody will noise are raw statistics. */
    val mayScore: Boolean = guarantee is Guarantee.Noised || (floors + listOfNotNull(policy)).all { it.rawStatistics }

    init {
        if (manifest.privacy is Guarantee.DpSgd && (manifest.holdout ?: 0.0) > 0 &&
            manifest.holdoutBy != HoldoutRule.CONTENT
        ) {
            throw PrivacyException(
                "the job is not safe: under mode dp_sgd, one example could move others in or out of training; " +
                    "ask the host's operator to remove evaluation.holdout_by",
            )
        }
        if (manifest.privateScores != null && assembly.guarantee == null) {
            throw PrivacyException(
                "the job is not safe: it has private scores and no privacy; tell the host's operator",
            )
        }
    }

    /** Returns why a device with this [ledger] may take no task of the job, and what to do, or null if it may. */
    fun objection(ledger: Ledger): String? = budget.objection(ledger)

    /** Returns the [ledger] after one more answer, or null to decline, once the host has [accepted] so many updates. */
    fun charge(ledger: Ledger, accepted: Int): Ledger? {
        // The app's own noise takes the place of the job's guarantee, unless that has noised the steps beforehand.
        val ofSteps = assembly.guarantee?.takeIf { it is Guarantee.DpSgd && it !== guarantee }?.cost
        return budget.charge(ofSteps?.let(ledger::plus) ?: ledger, accepted)
            ?.takeIf { charged -> limits.all { it.allows(charged, accepted) } }
    }

    /** Loads the training programs, on so many [threads] or the job's. The bundle must lack no file. It blocks. */
    fun load(threads: Int? = null): TaskRunner = TaskRunner(this, Engine(threads ?: manifest.device.threads))
}
