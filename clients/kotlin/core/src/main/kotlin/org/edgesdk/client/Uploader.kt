package org.edgesdk.client

import okhttp3.RequestBody
import org.edgesdk.Activity
import org.edgesdk.RefusedException
import org.edgesdk.Tensor
import org.edgesdk.protocol.Acknowledgement
import org.edgesdk.protocol.Cause
import org.edgesdk.protocol.JobClient
import org.edgesdk.protocol.Report
import org.edgesdk.protocol.RetryHint
import org.edgesdk.protocol.SumEntry
import org.edgesdk.protocol.SumResponse
import org.edgesdk.protocol.SumStage
import org.edgesdk.protocol.binaryBody
import org.edgesdk.protocol.isBadAnswer
import org.edgesdk.protocol.isTooLate
import org.edgesdk.protocol.jsonBody
import org.edgesdk.secagg.Answer
import org.edgesdk.secagg.SecureSum
import org.edgesdk.tensor.Safetensors
import java.nio.ByteBuffer

/** Begins a secure sum of an update, on the terms in a job's signed bundle. */
internal typealias SumFactory = (context: String, update: Map<String, Tensor>) -> SecureSum

/**
 * Gets a job's stored answer to the host, as it is or within a secure sum, and stores what became of it.
 *
 * - Nothing here can train, so whatever the host says, no ticket gets a second update.
 * - An update that is for a secure sum leaves only under a mask.
 * - A device that has helped to open a sum of a version enters no other sum of that version.
 */
internal class Uploader(private val member: Member, private val id: String, private val host: JobClient) {
    private val monitor = member.monitor
    private var attempt: Attempt? = null

    /** Takes the answer as far as it can go without waiting. [newSum] is null unless the job has secure sums. */
    suspend fun send(outbox: Outbox, newSum: SumFactory?): Step {
        monitor.show(Activity.Sending)
        return try {
            if (outbox.sum == null) upload(outbox) else contribute(outbox, outbox.sum, newSum)
        } catch (refusal: RefusedException) {
            attempt = null
            when {
                refusal.isTooLate -> {
                    member.updateJob(id) { settled() }
                    monitor.update { copy(late = late + 1) }
                }

                refusal.isBadAnswer && outbox.body != null -> {
                    member.updateJob(id) { withdrawn() }
                    monitor.update { copy(failed = failed + 1) }
                    monitor.warn(refusal.message.orEmpty())
                }

                else -> throw refusal
            }
            Step.Waiting(RetryHint.NONE.duration)
        }
    }

    private suspend fun upload(outbox: Outbox): Step {
        val body = outbox.body?.let { member.folder.find(it) } ?: return reportFailure(outbox, Cause.ANSWER_LOST)
        val acknowledgement = put(outbox, binaryBody(body))
        return settle(acknowledgement.status == Acknowledgement.Status.ACCEPTED, acknowledgement.retryAfter)
    }

    /** Answers for an update that cannot be sent. Training again would be a second release of the data. */
    private suspend fun reportFailure(outbox: Outbox, cause: Cause): Step {
        attempt = null
        val report = Report(outbox.ticket, Report.Outcome.FAILED, error = cause)
        val acknowledgement = put(outbox, binaryBody(ByteBuffer.wrap(report.toUpload().toByteArray())))
        // The host may have had the update before it was lost here.
        return settle(acknowledgement.status == Acknowledgement.Status.ACCEPTED, acknowledgement.retryAfter)
            .also { member.updateJob(id) { withdrawn() } }
    }

    private suspend fun put(outbox: Outbox, body: RequestBody): Acknowledgement =
        host.upload(outbox.ticket, body).also { countUp(body.contentLength()) }

    /** An update that the host asks for again, and accepts again, is still one turn. */
    private suspend fun settle(isAccepted: Boolean, hint: RetryHint): Step {
        member.updateJob(id) { settled().copy(accepted = if (isAccepted && isPending) accepted + 1 else accepted) }
        if (isAccepted) monitor.update { copy(updates = updates + 1) }
        return Step.Reported(hint.duration)
    }

    private suspend fun contribute(outbox: Outbox, context: String, newSum: SumFactory?): Step {
        val underWay = attempt?.takeIf { it.outbox.ticket == outbox.ticket && outbox.body != null }
        if (underWay == null && member.job(id).hasUnmasked(outbox.version)) return awaitOutcome(outbox)
        val current = underWay ?: run {
            val body = outbox.body?.let { member.folder.read(it) }
            if (body == null || newSum == null) return reportFailure(outbox, Cause.ANSWER_LOST)
            val upload = Safetensors.read(body)
            Attempt(outbox, newSum(context, upload.tensors), Report.of(upload)).also { attempt = it }
        }
        val response = current.advance()
        if (response.status == SumResponse.Status.AGAIN || response.status == SumResponse.Status.ACCEPTED) {
            attempt = null
        }
        return stepAfter(response)
    }

    /** Asks about a sum that the device helped to open, and whose secrets it no longer has. */
    private suspend fun awaitOutcome(outbox: Outbox): Step {
        val unmasked = member.job(id).unmasked?.takeIf { it.ticket == outbox.ticket && outbox.body != null }
        val response = unmasked?.let { host.pollSum(it.ticket, it.alias) }
        val isOut = response == null || response.status == SumResponse.Status.AGAIN
        return if (isOut) reportFailure(outbox, Cause.ALREADY_UNMASKED) else stepAfter(response)
    }

    private suspend fun stepAfter(response: SumResponse): Step = when (response.status) {
        SumResponse.Status.ACCEPTED -> settle(isAccepted = true, response.retryAfter)
        SumResponse.Status.ANSWER -> Step.Summing(PAUSE)
        SumResponse.Status.WAIT, SumResponse.Status.AGAIN -> Step.Summing(response.retryAfter.duration)
    }

    private fun countUp(bytes: Long) = monitor.update { copy(bytesUp = bytesUp + bytes) }

    /**
     * One attempt at a secure sum, over the network.
     *
     * Each stage's answer is resent until the host has it. The last is resent only if the host asks for it again, since
     * after an abort it would open a sum that no version will hold.
     */
    private inner class Attempt(val outbox: Outbox, private val sum: SecureSum, report: Report) {
        private var unsent: Pair<SumStage, RequestBody>? = SumStage.KEYS to jsonBody(SumEntry(sum.keys, report))

        /** Answers what the host asks, but no more often than there are stages. */
        suspend fun advance(): SumResponse {
            var response = exchange()
            repeat(SumStage.entries.size) {
                if (response.status != SumResponse.Status.ANSWER) return response
                unsent = when (val answer = sum.answer(response.request ?: return leave("it was asked nothing"))) {
                    is Answer.Refusal -> return leave(answer.reason)

                    is Answer.Shares -> SumStage.SHARES to jsonBody(answer)

                    is Answer.Upload -> SumStage.UPLOAD to binaryBody(answer.words)

                    is Answer.Unmask -> {
                        val opened = Unmasked(outbox.version, outbox.ticket, sum.alias)
                        member.updateJob(id) { copy(unmasked = opened) }
                        SumStage.UNMASK to jsonBody(answer)
                    }
                }
                response = exchange()
            }
            return response
        }

        private suspend fun exchange(): SumResponse {
            val (stage, body) = unsent ?: return host.pollSum(outbox.ticket, sum.alias)
            if (stage == SumStage.UNMASK) unsent = null
            return host.answerSum(outbox.ticket, sum.alias, stage, body).also {
                unsent = null
                countUp(body.contentLength())
            }
        }

        private fun leave(reason: String): SumResponse {
            monitor.warn("left a secure sum, which might have exposed this device's update: $reason")
            return SumResponse(SumResponse.Status.AGAIN, retryAfter = AFTER_UNSAFE_REQUEST)
        }
    }

    private companion object {
        val AFTER_UNSAFE_REQUEST = RetryHint(5.0)
    }
}
