package org.edgesdk.client

import org.edgesdk.DataException
import org.edgesdk.EdgeException
import org.edgesdk.HostException
import org.edgesdk.RefusedException
import org.edgesdk.ResourceException
import org.edgesdk.StorageException
import org.edgesdk.protocol.Listing
import org.edgesdk.protocol.RetryPolicy
import org.edgesdk.protocol.Unavailable
import kotlin.time.Duration
import kotlin.time.Duration.Companion.milliseconds
import kotlin.time.Duration.Companion.minutes
import kotlin.time.Duration.Companion.seconds
import kotlin.time.TimeMark
import kotlin.time.TimeSource

/**
 * Follows a population from job to job. Each job has a [JobLoop], which does all of its work.
 *
 * - A pending answer goes first. Otherwise the device checks in, and does one task of the first job that has one.
 * - A job that does not fit the device is set aside, and its reason is said once. Only the population can stop it.
 */
internal class Follower(
    private val member: Member,
    private val population: Population,
    private val models: ModelKeeper,
    private val trainee: Trainee,
    private val clock: TimeSource = TimeSource.Monotonic,
) : Loop {
    private val monitor = member.monitor
    private val retries = RetryPolicy(member.link)
    private val jobs = HashMap<String, Job>()
    private var keys = member.membership.keys
    private var listedBefore: Set<String>? = null

    override suspend fun step(): Step = try {
        advance().also { retries.succeeded() }
    } catch (failure: Unavailable) {
        // However long a proxy refuses, a population's host is waited for.
        val wait = retries.waitAfter(Unavailable(failure.message.orEmpty(), hint = failure.hint))
        Step.Away(wait, failure.message.orEmpty())
    }

    override fun close() = jobs.values.forEach { it.loop.close() }

    private suspend fun advance(): Step {
        trainee.forgetIfCleared()
        pending().firstNotNullOfOrNull { it.tryStep() }?.let { return it }

        val listing = population.checkIn()
        val listed = listing.jobs.take(MAX_JOBS)
        if (keys != member.membership.keys) { // Every bundle must be checked again.
            keys = member.membership.keys
            letGoOf(jobs.keys)
        }
        windUp(listing, listed.mapTo(HashSet()) { it.id })
        models.follow(listing.model)
        listed.filter { it.hasWork }.firstNotNullOfOrNull { job(it.id).tryStep() }?.let { return it }

        val pending = pending()
        val wait = (pending.map { it.dueIn } + listing.retryAfter.duration).min().coerceAtLeast(SHORTEST_WAIT)
        return if (pending.any { it.holdsUntil != null }) Step.Summing(wait) else Step.Waiting(wait)
    }

    private fun job(id: String) = jobs.getOrPut(id) { Job(id) }

    /** Returns the jobs that have an answer to send, unless they have been set aside. */
    private fun pending() =
        member.membership.jobs.filterValues { it.isPending }.keys.map(::job).filterNot { it.isSetAside }

    private suspend fun windUp(listing: Listing, listed: Set<String>) {
        val underWay = listed + pending().map { it.id }
        letGoOf(jobs.keys - underWay)
        member.update { keepingOnly(underWay) }
        if (listed == listedBefore) return
        member.evict()
        if (listedBefore == null) {
            monitor.tell("Following the population '${listing.name.take(100)}' as device ${member.membership.device}")
        }
        if (listed.isEmpty()) monitor.tell("No job is under way, so this device waits for the next")
        listedBefore = listed
    }

    private fun letGoOf(ids: Set<String>) = ids.toList().forEach {
        jobs.remove(it)?.loop?.close()
        monitor.showIdle(it, null)
    }

    /** How the device stands with one job, for as long as the device is open. */
    private inner class Job(val id: String) {
        val loop = JobLoop(member, id, trainee)
        private var due: TimeMark = clock.markNow()
        private var backoff = FIRST_BACKOFF
        private var isSkipped = false
        private var asideUntil = due

        /** Until when its secure sum has the device to itself. One that cannot gather devices must not stop others. */
        var holdsUntil: TimeMark? = null
            private set

        val dueIn: Duration get() = -due.elapsedNow()

        val isSetAside: Boolean get() = asideUntil.hasNotPassedNow()

        /** Takes a step, and returns null if that gave the device nothing to do, so that it tries the next job. */
        suspend fun tryStep(): Step? {
            if (due.hasNotPassedNow()) return null
            val answers = member.job(id).session.answers
            val step = try {
                loop.step()
            } catch (error: EdgeException) {
                skip(error)
                return null
            }
            isSkipped = false
            val hasAnswered = member.job(id).session.answers > answers
            if (hasAnswered || step !is Step.Summing) holdsUntil = null
            when (step) {
                is Step.Reported -> return step.also { backoff = FIRST_BACKOFF }

                is Step.Summing -> {
                    val deadline = holdsUntil ?: (clock.markNow() + HOLD).also { holdsUntil = it }
                    if (deadline.hasNotPassedNow()) return step
                    putOff(step.wait)
                }

                is Step.Waiting, is Step.Away -> putOff(step.wait)

                is Step.Over -> putOff()
            }
            return step.takeIf { hasAnswered }
        }

        /** Puts the job off, or sets it aside, for this [error]. One that is not the job's own is thrown. */
        private suspend fun skip(error: EdgeException) {
            val code = (error as? RefusedException)?.code
            if (error is StorageException || code == "copied" || code == "replaced") throw error
            holdsUntil = null
            if (code == "job_over" || code == "unknown_job") {
                if (member.job(id).isPending) monitor.update { copy(late = late + 1) }
                member.updateJob(id) { copy(outbox = null) }
                return putOff()
            }
            if (code == "bad_token") return putOff() // The next check-in tells whether the device has to enrol again.
            val mayPass =
                error is DataException || error is ResourceException || (error is HostException && error.isTemporary)
            if (mayPass) putOff() else setAside()
            if (!isSkipped) monitor.warn("skipping job $id: ${error.message}")
            isSkipped = true
            monitor.showIdle(id, error.message)
        }

        private fun setAside() {
            loop.close()
            putOff(SET_ASIDE)
            asideUntil = due
        }

        private fun putOff(wait: Duration = backoff.also { backoff = minOf(it * 2, 1.minutes) }) {
            due = clock.markNow() + wait
        }
    }

    private companion object {
        /** A host has no more under way. */
        const val MAX_JOBS = 100
        val HOLD = 10.seconds
        val FIRST_BACKOFF = 100.milliseconds
        val SHORTEST_WAIT = 10.milliseconds
    }
}
