package org.edgesdk.protocol

import kotlinx.serialization.DeserializationStrategy
import kotlinx.serialization.serializer
import okhttp3.Request
import okhttp3.RequestBody
import okhttp3.Response
import org.edgesdk.HostException
import org.edgesdk.bundle.KeyHistory
import org.edgesdk.util.MalformedException
import org.edgesdk.util.decodeJson
import org.edgesdk.util.parseJson
import java.net.URLEncoder
import java.nio.ByteBuffer

private const val MAX_ANSWER_BYTES = 1L shl 20

/**
 * The requests that jobs and populations have in common. Each is safe to repeat, and is tried once.
 *
 * One that fails throws [Unavailable] if it may succeed later, and otherwise an `EdgeException`.
 */
internal sealed class HostClient(
    protected val transport: Transport,
    private val root: String,
    protected val credential: Credential,
) : BlobSource {
    protected val link: JoinLink get() = transport.link

    /** Gives back any task. The host then refuses the credential until it enrols again. */
    suspend fun leave() {
        ask<LeaveResponse>(signed("leave").post(RequestBody.EMPTY))
    }

    override suspend fun download(blob: Blob, start: Long, write: (ByteBuffer) -> Unit) {
        val request = signed("blobs", blob.sha256).apply { if (start > 0) header("Range", "bytes=$start-") }
        transport.exchange(request.build()) { response ->
            if (response.code == 416) throw WrongBlob()
            val isPage = response.body.contentType()?.subtype == "html"
            if (isPage || (response.code != 200 && response.code != 206)) throw failureOf(response)
            val offset = if (response.code == 206) start else 0 // A proxy may ignore the range.
            if (response.body.contentLength() !in setOf(-1, blob.size - offset)) throw WrongBlob()
            val source = response.body.source().apply { skip(start - offset) }
            val block = ByteArray(64 shl 10)
            var left = blob.size - start
            while (left > 0) {
                val count = source.read(block, 0, minOf(left, block.size.toLong()).toInt())
                if (count < 0) throw Unavailable("a download was cut short")
                write(ByteBuffer.wrap(block, 0, count))
                left -= count
            }
        }
    }

    /** Begins a request that shows the device's credential. */
    protected open fun signed(vararg path: String): Request.Builder = request(credential.secret, *path)

    protected fun request(bearer: String, vararg path: String): Request.Builder = Request.Builder()
        .url("${link.base.trimEnd('/')}/v1/$root/${path.joinToString("/", transform = ::percentEncoded)}")
        .header("Authorization", "Bearer $bearer")
        .header("Accept-Encoding", "identity") // Sizes and ranges count the bytes as they are.

    protected suspend inline fun <reified T> ask(request: Request.Builder): T = ask(request, serializer<T>())

    protected suspend fun <T> ask(request: Request.Builder, answer: DeserializationStrategy<T>): T =
        transport.exchange(request.build()) { response ->
            if (!response.isSuccessful) throw failureOf(response)
            try {
                decodeJson(answer, parseJson(response.boundedText()))
            } catch (error: MalformedException) {
                if (!error.isUnknown) throw failureOf(response)
                throw HostException("${link.base} needs a newer release of this library: ${error.message}; upgrade it")
            }
        }

    private fun failureOf(response: Response): Exception {
        val refusal = try {
            decodeJson<Refusal>(response.boundedText())
        } catch (_: MalformedException) {
            null
        }
        val hint = response.header("Retry-After")?.toUIntOrNull()?.let { RetryHint(it.toDouble()) }
        return RetryPolicy.failureOf(link, response.code, refusal, hint)
    }

    private fun Response.boundedText(): String = peekBody(MAX_ANSWER_BYTES).bytes().decodeToString()
}

/**
 * A device's requests in one job.
 *
 * @param id the job, which is the link's own unless that is a population's.
 * @param session gives the session that the device has stored.
 */
internal class JobClient(
    transport: Transport,
    credential: Credential,
    id: String = transport.link.id,
    private val session: () -> Session,
) : HostClient(transport, "jobs/$id", credential) {
    /** Enrols with the link's token or, as a member of a population, with the credential. */
    suspend fun enrol(engines: List<String>, componentTypes: List<String>): EnrolmentResponse {
        val bearer = if (link.isOfPopulation) credential.secret else link.token
        return ask(request(bearer, "devices").post(jsonBody(Enrolment(credential, engines, componentTypes))))
    }

    /** @param lastTicket the latest that the device has answered. A host that never issued it is an older copy. */
    suspend fun checkIn(lastTicket: String? = null): CheckInResponse {
        val request = signed("check-in").post(RequestBody.EMPTY)
        if (lastTicket != null) request.header("Edge-Ticket", percentEncoded(lastTicket))
        return ask(request)
    }

    suspend fun standBy(reason: IdleReason): CheckInResponse =
        ask(signed("stand-by", reason.name.lowercase()).post(RequestBody.EMPTY))

    suspend fun newest(): Version = ask(signed("newest"))

    /** Returns the patch to [blob] from the weights with the hash [held], or null if none comes. */
    suspend fun patch(blob: Blob, held: String): Patch? = try {
        transport.exchange(signed("blobs", blob.sha256, "since", held).build()) { response ->
            if (response.code == 200) Patch(response.peekBody(blob.size).bytes()) else null
        }
    } catch (_: Unavailable) {
        null
    }

    /** Sends a report, as a [binaryBody]. */
    suspend fun upload(ticket: String, body: RequestBody): Acknowledgement = ask(signed("reports", ticket).put(body))

    suspend fun pollSum(ticket: String, alias: String): SumResponse = ask(signed("sums", ticket, alias))

    /** Answers a stage with a [jsonBody], or the stage `upload` with a [binaryBody]. */
    suspend fun answerSum(ticket: String, alias: String, stage: SumStage, body: RequestBody): SumResponse =
        ask(signed("sums", ticket, alias, stage.name.lowercase()).put(body))

    override fun signed(vararg path: String): Request.Builder =
        super.signed(*path).header("Edge-Session", session().header)
}

/** A member's requests to the population that its link names. */
internal class PopulationClient(transport: Transport, credential: Credential) :
    HostClient(transport, "populations/${transport.link.id}", credential) {
    suspend fun enrol(signInToken: String? = null): Member =
        ask(request(link.token, "devices").post(jsonBody(MemberEnrolment(credential, signInToken))))

    suspend fun checkIn(): Listing = ask(signed("check-in").post(RequestBody.EMPTY))

    suspend fun keys(): KeyHistory = ask(signed("keys"))
}

private fun percentEncoded(text: String): String = URLEncoder.encode(text, "UTF-8").replace("+", "%20")
