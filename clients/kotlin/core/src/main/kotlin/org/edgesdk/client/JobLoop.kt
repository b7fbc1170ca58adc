package org.edgesdk.client

import kotlinx.coroutines.currentCoroutineContext
import kotlinx.coroutines.ensureActive
import org.edgesdk.Activity
import org.edgesdk.DataException
import org.edgesdk.RefusedException
import org.edgesdk.Resource
import org.edgesdk.ResourceException
import org.edgesdk.Stop
import org.edgesdk.Tensor
import org.edgesdk.data.Examples
import org.edgesdk.pipeline.Abilities
import org.edgesdk.pipeline.Answer
import org.edgesdk.pipeline.Readiness
import org.edgesdk.pipeline.TaskRunner
import org.edgesdk.privacy.Guarantee
import org.edgesdk.protocol.Blob
import org.edgesdk.protocol.Cause
import org.edgesdk.protocol.CheckInResponse
import org.edgesdk.protocol.EnrolmentResponse
import org.edgesdk.protocol.IdleReason
import org.edgesdk.protocol.Report
import org.edgesdk.protocol.RetryPolicy
import org.edgesdk.protocol.Task
import org.edgesdk.protocol.Unavailable
import org.edgesdk.secagg.SecureSum
import org.edgesdk.tensor.Safetensors
import kotlin.time.Duration.Companion.seconds
import kotlin.time.TimeMark
import kotlin.time.TimeSource

/**
 * One device in one job, whether its own link or a population names it: it enrols, checks in, trains and reports.
 *
 * Whenever it is killed, and whatever the network loses:
 * - an answer, its privacy charge and the tensors that it keeps are stored together before a byte of it leaves;
 * - only those bytes are ever sent as that ticket's update, so no ticket is noised or charged twice.
 */
internal class JobLoop(private val member: Member, private val id: String, private val trainee: Trainee) : Loop {
    private val monitor = member.monitor
    private val options = trainee.options
    private val host = member.jobClient(id)
    private val retries = RetryPolicy(member.link)
    private val uploader = Uploader(member, id, host)
    private val prefix = if (member.link.isOfPopulation) "Job $id: " else ""
    private val record get() = member.job(id)

    private var loaded: LoadedJob? = null
    private var awaySince: TimeMark? = null
    private var isIdle = false

    override suspend fun step(): Step = try {
        advance().also {
            retries.succeeded()
            awaySince = null
        }
    } catch (failure: Unavailable) {
        val away = awaySince ?: TimeSource.Monotonic.markNow().also { awaySince = it }
        if (record.isOver && away.elapsedNow() > AFTER_END) {
            Step.Over(Stop.Finished())
        } else {
            Step.Away(retries.waitAfter(failure), failure.message.orEmpty())
        }
    }

    override fun close() {
        loaded?.close()
        loaded = null
    }

    private suspend fun advance(): Step = try {
        trainee.forgetIfCleared()
        if (record.isPending) send() else askForWork(job())
    } catch (refusal: RefusedException) {
        when {
            refusal.code == "unknown_blob" && loaded != null -> throw Unavailable("the task's weights are gone")

            refusal.code == "bad_token" && record.welcome != null -> {
                close()
                member.updateJob(id) { settled().copy(welcome = null) }
                throw forgotten()
            }

            else -> throw refusal
        }
    }

    /** Enrols at each start, since the bundle may have changed. */
    private suspend fun job(): LoadedJob = loaded ?: run {
        val welcome = try {
            enrol()
        } catch (refusal: RefusedException) {
            record.welcome?.takeIf { refusal.code == "bad_token" } ?: throw refusal // The link has been rotated.
        }
        member.update {
            val joined = withJob(id) { copy(welcome = welcome, session = session.restarted()) }
            if (member.link.isOfPopulation) joined else joined.copy(device = welcome.device)
        }
        LoadedJob.open(member, host, welcome, options).also { job ->
            loaded = job
            (job.pipeline.guarantee as? Guarantee.Noised)?.let { monitor.update { copy(jobDelta = it.delta) } }
            monitor.tell("${prefix}Joined '${job.manifest.name.take(100)}' as device ${welcome.device}")
        }
    }

    private suspend fun enrol(): EnrolmentResponse = host.enrol(Abilities.engines, Abilities.of(options.components))

    private suspend fun askForWork(job: LoadedJob): Step {
        // An ineligible device reads no example, and fetches no weights.
        val unmet = job.manifest.eligibility?.unmetCondition(trainee.attributes())
        val examples = if (unmet == null) trainee.examples() else null
        val readiness = examples?.let { runnerOf(job).readiness(it, trainee.attributes()) }
            ?: Readiness.Idle(IdleReason.INELIGIBLE, unmet.orEmpty())
        val idle = readiness as? Readiness.Idle
        if (readiness is Readiness.Unfit) {
            if (examples !is Examples.Stored) throw DataException(readiness.text) // A store may yet fill.
            noteIdle(readiness.text)
            return Step.Waiting(PAUSE)
        }
        noteIdle(idle?.text)

        val response = if (idle == null) host.checkIn(record.lastTicket) else host.standBy(idle.reason)
        val stop = when (response.status) {
            CheckInResponse.Status.FINISHED -> Stop.Finished(hasFailed = response.stopped == "failed")
            CheckInResponse.Status.RETIRED -> Stop.Retired
            CheckInResponse.Status.TASK, CheckInResponse.Status.WAIT -> null
        }
        member.updateJob(id) { copy(isOver = stop != null, outbox = outbox.takeIf { stop == null }) }
        if (stop != null) return Step.Over(stop)

        val (_, task, weights) = response
        if (task == null || weights == null || examples == null || idle?.reason == IdleReason.INELIGIBLE) {
            return Step.Waiting(response.retryAfter.duration.let { if (idle == null) it else maxOf(it, PAUSE) })
        }
        if (task.ticket != record.outbox?.ticket) answer(job, task, weights, examples)
        return send()
    }

    /** A device that refuses a job for its size tells the host which resource is short, but not by how much. */
    private suspend fun runnerOf(job: LoadedJob): TaskRunner = try {
        job.runner(trainee)
    } catch (shortage: ResourceException) {
        val isMemory = shortage.resource == Resource.MEMORY
        runCatching { host.standBy(if (isMemory) IdleReason.TOO_LITTLE_MEMORY else IdleReason.TOO_LITTLE_DISK) }
        currentCoroutineContext().ensureActive()
        throw shortage
    }

    private fun noteIdle(reason: String?) {
        if (reason != null && !isIdle) monitor.warn("${prefix}taking no training task for now: $reason")
        if (reason == null && isIdle) monitor.tell("${prefix}This device can now train, and asks for work")
        isIdle = reason != null
        monitor.showIdle(id, reason)
    }

    /** Runs a task, and stores its answer together with its charge and the tensors that it keeps. */
    private suspend fun answer(job: LoadedJob, task: Task, weights: Blob, examples: Examples) {
        val generation = (examples as? Examples.Stored)?.snapshot?.generation
        val keptBefore = record.kept.takeIf { record.generation == generation }
        val tensors = keptBefore?.let { recall(it) }.orEmpty()
        val ledger = member.folder.state.ledger
        val answer = if (record.hasUnmasked(task.version)) { // To train would spend on an update that may not leave.
            val report = Report(task.ticket, Report.Outcome.FAILED, error = Cause.ALREADY_UNMASKED)
            Answer(report, emptyMap(), ledger, tensors)
        } else {
            val file = job.weights(weights, id)
            monitor.show(Activity.Working(job.manifest.name, task.version))
            runnerOf(job).run(task, file, examples, tensors, ledger, record.accepted)
        }
        val outcome = answer.report.outcome
        val isSummed = job.newSum != null && outcome == Report.Outcome.DONE
        val sum = SecureSum.contextOf(id, task.version, weights.sha256).takeIf { isSummed }
        member.folder.update { put ->
            val outbox = Outbox(task.ticket, task.version, put(answer.report.toUpload(answer.tensors)), true, sum)
            val kept = when {
                answer.kept.isEmpty() -> null
                answer.kept === tensors && record.kept == keptBefore -> keptBefore
                else -> put(Safetensors(answer.kept))
            }
            copy(ledger = answer.ledger).withMembership(member.link.key) {
                withJob(id) {
                    copy(
                        session = session.answered(),
                        outbox = outbox,
                        lastTicket = task.ticket,
                        isCounted = isCounted || job.pipeline.guarantee != null,
                        kept = kept,
                        generation = generation,
                    )
                }
            }
        }
        tellOf(task, outcome, answer.failure?.message)
    }

    /** Losing the kept tensors costs accuracy, but no privacy. */
    private suspend fun recall(sha256: String): Map<String, Tensor>? {
        val content = member.folder.read(sha256)
        if (content == null) monitor.warn("${prefix}what this device kept for the job is damaged, so it starts afresh")
        return content?.let { Safetensors.read(it).tensors }
    }

    private fun tellOf(task: Task, outcome: Report.Outcome, failure: String?) {
        monitor.update { copy(lastFailure = failure, failed = failed + if (outcome == Report.Outcome.FAILED) 1 else 0) }
        if (failure != null) monitor.warn("${prefix}a task failed: $failure")
        val kind = if (task.kind == Task.Kind.EVALUATE) "evaluation " else ""
        val isHidden = failure != null && outcome == Report.Outcome.DONE
        val ending = if (isHidden) "failed, which its private update hides" else outcome.name.lowercase()
        monitor.tell("${prefix}Version ${task.version}: $kind$ending")
    }

    private suspend fun send(): Step {
        val newSum = record.outbox?.sum?.let { job().newSum } // The terms of a sum are in the signed bundle.
        trainee.forgetIfCleared()
        return retries.uploading(probe = { enrol() }) { uploader.send(checkNotNull(record.outbox), newSum) }
    }

    private companion object {
        /** How long a device that has heard of the job's end looks for the host, which may be back with more rounds. */
        val AFTER_END = 15.seconds
    }
}
