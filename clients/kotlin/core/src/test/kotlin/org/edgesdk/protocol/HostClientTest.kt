package org.edgesdk.protocol

import kotlinx.coroutines.CompletableDeferred
import kotlinx.coroutines.Dispatchers
import kotlinx.coroutines.cancelAndJoin
import kotlinx.coroutines.launch
import kotlinx.coroutines.runBlocking
import mockwebserver3.SocketEffect
import okhttp3.Request
import okhttp3.RequestBody
import okhttp3.tls.HandshakeCertificates
import okhttp3.tls.HeldCertificate
import okio.BufferedSink
import org.edgesdk.ConfigException
import org.edgesdk.EdgeException
import org.edgesdk.HostException
import org.edgesdk.RefusedException
import org.edgesdk.testing.double
import org.edgesdk.testing.int
import org.edgesdk.testing.text
import org.edgesdk.testing.vectors
import org.edgesdk.util.sha256
import org.junit.jupiter.api.TestFactory
import org.junit.jupiter.api.Timeout
import org.junit.jupiter.api.io.TempDir
import java.io.File
import java.util.concurrent.TimeUnit
import kotlin.random.Random
import kotlin.test.Test
import kotlin.test.assertContains
import kotlin.test.assertContentEquals
import kotlin.test.assertEquals
import kotlin.test.assertFailsWith
import kotlin.test.assertNull
import kotlin.time.Duration.Companion.seconds

@Timeout(50) // This is less than the transport's own limit on silence.
internal class HostClientTest : LoopbackHost() {
    @TestFactory
    fun `each answer to a check-in leads to its action`() = vectors("answers", "check_ins") { case ->
        answer(case.text("body"), case.int("status"))
        val action = try {
            runBlocking { client().checkIn() }.status.name.lowercase()
        } catch (failure: Unavailable) {
            assertEquals(case["retry_after"]?.let { case.double("retry_after").seconds }, failure.hint?.duration)
            "retry"
        } catch (failure: EdgeException) {
            assertEquals(case["code"]?.let { case.text("code") }, (failure as? RefusedException)?.code)
            "stop"
        }
        assertEquals(case.text("action"), action)
    }

    @Test
    fun `a report is streamed from its file, with the session and no name of the client`(@TempDir folder: File) {
        val content = Random(0).nextBytes(1 shl 20)
        val file = folder.resolve("outbox").apply { writeBytes(content) }
        answer("""{"status": "accepted", "retry_after": 1e9}""")
        assertEquals(600.seconds, runBlocking { client().upload("3/é +", binaryBody(file)) }.retryAfter.duration)
        with(server.takeRequest()) {
            assertEquals("PUT /edge/v1/jobs/job/reports/3%2F%C3%A9%20%2B", "$method $target")
            assertEquals("Bearer ${credential.secret}", headers["Authorization"])
            assertEquals("1.2.3", headers["Edge-Session"])
            assertNull(headers["User-Agent"])
            assertContentEquals(content, body?.toByteArray())
        }
    }

    @Test
    fun `a member shows the link's token to its population, and its credential to a job`(): Unit = runBlocking {
        repeat(2) { answer("""{"device": "d", "bundle": {"sha256": "$HASH", "size": 1}}""") }
        val transport = transport(id = "p-1")
        PopulationClient(transport, credential).enrol()
        JobClient(transport, credential, "7", ::Session).enrol(listOf("onnx"), emptyList())
        assertEquals(
            listOf("populations/p-1/devices Bearer the-links-token", "jobs/7/devices Bearer ${credential.secret}"),
            List(2) { server.takeRequest().run { "${target.removePrefix("/edge/v1/")} ${headers["Authorization"]}" } },
        )
    }

    @Test
    fun `only the pinned certificate is sent anything, whatever its name`(): Unit = runBlocking {
        val held = HeldCertificate.Builder().commonName("elsewhere").build()
        server.useHttps(HandshakeCertificates.Builder().heldCertificate(held).build().sslSocketFactory())
        val wrong = assertFailsWith<HostException> { client(transport("https", HASH)).checkIn() }
        assertContains(wrong.message.orEmpty(), "is not the one in the join link")
        assertFailsWith<HostException> { client(transport("https")).checkIn() }
        answer("""{"status": "finished"}""")
        val pinned = client(transport("https", held.certificate.encoded.sha256()))
        assertEquals(CheckInResponse.Status.FINISHED, pinned.checkIn().status)
        val requests = generateSequence { server.takeRequest(0, TimeUnit.SECONDS) }
        assertEquals(1, requests.count { "Authorization" in it.headers.names() })
    }

    @Test
    fun `plain HTTP is refused with a pin, and off loopback unless it is allowed`() {
        assertFailsWith<ConfigException> { transport("http", HASH) }
        val remote = JoinLink("http://host.example", "job", "token", HASH)
        assertFailsWith<ConfigException> { Transport(remote) }
        Transport(remote, allowPlainHttp = true).close()
    }

    @Test
    fun `a redirect is not followed`(): Unit = runBlocking {
        answer(status = 307) { addHeader("Location", "/elsewhere") }
        answer("""{"status": "finished"}""")
        assertFailsWith<Unavailable> { client().checkIn() }
        assertEquals(1, server.requestCount)
    }

    @Test
    fun `an answer is read no further than a mebibyte`(): Unit = runBlocking {
        answer("""{"padding": "${"x".repeat(1 shl 20)}", "status": "finished"}""")
        assertFailsWith<Unavailable> { client().checkIn() }
    }

    @Test
    fun `cancelling breaks off a wait for the headers, and one for the body`(): Unit = runBlocking {
        answer { onResponseStart(SocketEffect.Stall) }
        val asking = launch(Dispatchers.Default) { client().checkIn() }
        server.takeRequest()
        asking.cancelAndJoin()

        answer("12") { setHeader("Content-Length", 9) }
        val begun = CompletableDeferred<Unit>()
        val reading = launch { client().download(Blob(HASH, 9), 0) { begun.complete(Unit) } }
        begun.await()
        reading.cancelAndJoin()
        assertEquals(2, server.requestCount)
    }

    @Test
    fun `a fault on OkHttp's thread reaches the caller, typed`(): Unit = runBlocking {
        val body = object : RequestBody() {
            override fun contentType() = null

            override fun writeTo(sink: BufferedSink) = throw SecurityException("Permission denied")
        }
        val transport = transport()
        val request = Request.Builder().url(transport.link.url).put(body).build()
        assertFailsWith<HostException> { transport.exchange(request) {} }
    }
}
