package org.edgesdk.pipeline

import org.edgesdk.Filter
import org.edgesdk.Payload
import org.edgesdk.TaskContext
import org.edgesdk.privacy.Guarantee
import org.edgesdk.protocol.Cause
import org.edgesdk.protocol.Report
import org.edgesdk.protocol.Report.Outcome
import org.edgesdk.tensor.isFinite
import org.edgesdk.tensor.replaceFloats
import kotlin.math.sqrt

/** What may be said of a task, and what only the app may know. */
internal data class Released(val report: Report, val failure: Failure?)

/** The way out of a device: the out filters, any clipping and noise, and the gate. */
internal class Release(private val pipeline: Pipeline) {
    private val assembly = pipeline.assembly
    private val job = assembly.guarantee
    private val ownNoise = pipeline.components.noise?.guarantee
    private val lastFilters = pipeline.components.lastFilters

    /** The app's own noise is charged for the update alone, so no loss goes beside it. */
    private val privateLoss = assembly.privateLoss.takeIf { ownNoise == null }

    /** Returns the norm that a private loss leaves for an update and its scores. */
    fun roomIn(guarantee: Guarantee): Double = guarantee.clipNorm * sqrt(1 - (privateLoss?.share ?: 0.0))

    /** Calls [work] to fill the [payload], and then makes that fit to leave, in place. It leaves only as `done`. */
    suspend fun run(ticket: String, payload: Payload, task: TaskContext, work: suspend () -> Unit): Released =
        if (pipeline.guarantee == null) openly(ticket, payload, task, work) else privately(ticket, payload, task, work)

    private suspend fun openly(
        ticket: String,
        payload: Payload,
        task: TaskContext,
        work: suspend () -> Unit,
    ): Released {
        val failure = failureIn {
            work()
            (assembly.outFilters + lastFilters).forEach { it.filter(payload, task) }
            payload.requireFinite()
            payload.requireReportable()
        }
        val report = when {
            !pipeline.isOpen -> Report(ticket, if (failure == null) Outcome.DONE else Outcome.FAILED)
            failure == null -> Report(ticket, Outcome.DONE, payload.examples, payload.finiteStats)
            else -> Report(ticket, Outcome.FAILED, error = failure.code)
        }
        return Released(report, failure)
    }

    /** Whether a step fails can depend on the data. So zeros take its place, and leave as any other update would. */
    private suspend fun privately(
        ticket: String,
        update: Payload,
        task: TaskContext,
        work: suspend () -> Unit,
    ): Released {
        var failure: Failure? = null

        suspend fun orZeros(step: suspend () -> Unit): Boolean {
            val found = failureIn { step() } ?: return true
            failure = failure ?: found
            update.tensors.values.forEach { it.replaceFloats { _, _ -> 0f } }
            return false
        }

        orZeros(work)
        for (filter in assembly.outFilters) orZeros { filter.filter(update, task) }
        orZeros { update.requireFinite() }
        if (job is Guarantee.Local) protect(update)
        for (filter in assembly.lateFilters) {
            failureIn { filter.filterCopyOf(update, task) }?.let { failure = failure ?: it }
        }
        // An app's filter may be there to hold something back, so if it fails, its input must not leave either.
        val hasPassed = lastFilters.isEmpty() ||
            orZeros {
                lastFilters.forEach { it.filter(update, task) }
                update.requireFinite()
            }
        if (!hasPassed) update.stats.clear()
        if (!hasPassed && job is Guarantee.Local) protect(update)
        ownNoise?.protect(update.tensors)
        if (job !is Guarantee.Local) protect(update) // Clipping comes last, so that nothing lengthens the update again.

        val loss = privateLoss?.protect(job as Guarantee.PerDevice, emptyMap(), update.stats["loss"])
        return Released(Report(ticket, Outcome.DONE, stats = loss?.let { mapOf("loss" to it) }.orEmpty()), failure)
    }

    /** Does the job's part. With a private loss it leaves room for that, which is noised once the filters have run. */
    private fun protect(update: Payload) {
        val manifest = pipeline.bundle.manifest
        if (job != null && job !is Guarantee.DpSgd) {
            manifest.privateScores?.clip(update.tensors - manifest.unclipped, roomIn(job))
        }
        privateLoss?.protect(job as Guarantee.PerDevice, update.tensors, loss = null)
            ?: job?.protect(update.tensors, manifest.unclipped)
    }

    /** Keeps only what a filter does to the statistics, since no job may change an update after its noise. */
    private fun Filter.filterCopyOf(sealed: Payload, task: TaskContext) {
        if (this is StatsKeeper) return filter(sealed, task)
        val copy = Payload(sealed.kind, sealed.tensors.mapValues { it.value.copy() }).apply { stats += sealed.stats }
        filter(copy, task)
        sealed.stats.apply { clear() } += copy.stats
    }
}

private const val MAX_EXAMPLES = 1_000_000_000
private const val MAX_STATS = 64
private const val MAX_STAT_NAME = 64

private val Payload.finiteStats get() = stats.filterValues { it.isFinite() }

private fun Payload.requireFinite() {
    val (name, _) = tensors.entries.find { !it.value.isFinite() } ?: return
    throw Failure(Cause.DIVERGED, "the update of $name holds NaN or infinity; a lower learning rate may help")
}

private fun Payload.requireReportable() {
    if ((examples ?: 0) !in 0..MAX_EXAMPLES) {
        throw Failure(Cause.BAD_OUTPUT, "a filter made the number of examples $examples; give 0 to $MAX_EXAMPLES")
    }
    if (finiteStats.size > MAX_STATS || finiteStats.keys.any { it.length > MAX_STAT_NAME }) {
        throw Failure(Cause.BAD_OUTPUT, "give at most $MAX_STATS statistics, with names of $MAX_STAT_NAME characters")
    }
}
