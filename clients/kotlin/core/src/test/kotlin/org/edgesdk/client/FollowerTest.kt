package org.edgesdk.client

import kotlinx.serialization.json.JsonObject
import kotlinx.serialization.json.jsonObject
import org.edgesdk.DataException
import org.edgesdk.DeviceOptions
import org.edgesdk.Example
import org.edgesdk.HostException
import org.edgesdk.PrivacyMode
import org.edgesdk.PrivacyPolicy
import org.edgesdk.RefusedException
import org.edgesdk.Stop
import org.edgesdk.Tensor
import org.edgesdk.protocol.JoinLink
import org.edgesdk.protocol.Transport
import org.edgesdk.testing.assertClose
import org.edgesdk.testing.fileOf
import org.edgesdk.testing.list
import org.edgesdk.testing.tensor
import org.edgesdk.testing.tensors
import org.edgesdk.testing.text
import org.edgesdk.testing.vectorFile
import org.edgesdk.util.parseJson
import org.edgesdk.util.region
import kotlin.test.Test
import kotlin.test.assertContains
import kotlin.test.assertEquals
import kotlin.test.assertFailsWith
import kotlin.test.assertFalse
import kotlin.test.assertIs
import kotlin.test.assertNull
import kotlin.test.assertTrue
import kotlin.time.Duration.Companion.minutes
import kotlin.time.TestTimeSource

private fun Tensor.row(index: Int) =
    (byteSize / shape[0]).let { Tensor(dtype, shape.drop(1), buffer.region(index * it, it)) }

internal class FollowerTest : MockHost() {
    private val population get() = link("p-app")
    private val vector = parseJson(vectorFile("graphs.json").readText()).jsonObject.list("valid").first().jsonObject
    private val jobsAnswered get() = seen("reports").map { it.url.pathSegments[2] }

    private fun promote(version: Int, graph: String = "assorted", files: JsonObject = vector) {
        val (weights, frozen) = listOf("weights", "frozen").map { blob(files.text(it).hexToByteArray()) }
        promoted = """{"job": "j", "name": "n", "version": $version, "weights": $weights, "frozen": $frozen,
            "graph": ${blob(vectorFile("graphs/$graph.graph").readBytes())}}"""
    }

    @Test
    fun `jobs that do not fit are skipped and fetched once, and a later link cannot lift the floor`() = test {
        serve("linear", id = "a-open")
        serve("an-answer-wrong-in-every-trial", id = "b-broken")
        serve("local", id = "c-private", rounds = 2)
        val floor = PrivacyPolicy(epsilon = null, modes = setOf(PrivacyMode.LOCAL))
        assertIs<Stop.NoWork>(open(link("p-app", floor)).train())
        val downloads = seen("blobs").size
        val device = open(population)
        assertIs<Stop.NoWork>(device.train())
        assertEquals(listOf("c-private", "c-private"), jobsAnswered)
        assertEquals(setOf("a-open", "b-broken"), device.status.value.whyIdle.keys)
        assertEquals(downloads, seen("blobs").size)
    }

    @Test
    fun `a job that fails its self-test stops no other, and two jobs share their detached files`() = test {
        serve("an-answer-wrong-in-every-trial", id = "a-broken")
        serve("linear", id = "b")
        val device = open(population).apply { train() }
        serve("linear", id = "c", keys = """{"name": "another"}""")
        device.train()
        assertEquals(listOf("b", "c"), jobsAnswered)
        assertEquals(1, seen("blobs").count { it.url.pathSegments[2] == "c" })
    }

    @Test
    fun `a job that has refused, and a model that could not be written, are tried again after ten minutes`() = test {
        serve("linear")
        promote(1)
        script("devices", refusal("incapable", 422))
        val data = fileOf(mapOf("x" to Tensor.of(FloatArray(4), listOf(2, 2)), "y" to Tensor.of(longArrayOf(0, 1))))
        val clock = TestTimeSource()
        StateFolder(folder).use { state ->
            val member = Member(state, Transport(JoinLink.parse(population)), Monitor()).apply { join(policy = null) }
            val host = Population(member, signInToken = null)
            val models = ModelKeeper(member, host, clock)
            val trainee = Trainee(state, store = null, data, DeviceOptions()) { emptyMap() }
            Follower(member, host, models, trainee, clock).use { follower ->
                state.models.writeText("in the way")
                follower.step()
                state.models.delete()
                for ((wait, done) in listOf(9.minutes to (0 to null), 1.minutes to (1 to 1L))) {
                    clock += wait
                    follower.step()
                    assertEquals(done, uploads.size to models.stored?.listed?.version)
                }
            }
        }
    }

    @Test
    fun `a pending answer goes first, and the end of its job settles it`() = test {
        serve("linear")
        script("reports", BUSY)
        open(population).train()
        serve("linear", rounds = 0)
        script("reports", refusal("job_over", 410))
        assertEquals(1, open(population).apply { train() }.status.value.late)
        assertEquals(emptyList(), folder.resolve("tensors").list()!!.asList())
    }

    @Test
    fun `being replaced stops the device`() = test {
        serve("linear")
        script("check-in", refusal("replaced", 403))
        assertEquals("replaced", assertFailsWith<RefusedException> { open(population).run() }.code)
    }

    @Test
    fun `a forged history of keys changes nothing, and is fetched once`() = test {
        serve("linear", rounds = 2)
        successions = 1
        val hash = "ab".repeat(32)
        val forged = """{"key": "$hash", "successor": "$hash", "still_trusted": "$hash", "signature": "$hash$hash"}"""
        script("keys", reply("""{"successions": [$forged]}"""))
        open(population).train()
        assertEquals(2 to 1, uploads.size to seen("keys").size)
    }

    @Test
    fun `the sign-in token is asked for only to enrol, and is never stored`() = test {
        var asked = 0
        val options = DeviceOptions(signInToken = { "the.users.token${++asked}" })
        repeat(2) { open(population, options).train() }
        script("listing", refusal("bad_token", 401))
        open(population, options).train()
        assertEquals(2, asked)
        assertContains(seen("members").last().body!!.utf8(), "the.users.token2")
        assertFalse(folder.walk().any { it.isFile && "the.users" in it.readText() })
    }

    @Test
    fun `the promoted model predicts as PyTorch does, offline, and a bad one does not replace it`() = test {
        val inputs = vector.tensors("inputs")
        fun example(row: Int) = Example { inputs.forEach { (name, rows) -> put(name, rows.row(row)) } }
        assertNull(open(population).predict(example(0)))
        promote(1)
        open(population).train()
        promote(2, "an-altered-template")
        assertEquals(1L to false, open(population).apply { train() }.promotedModel()?.run { version to isCurrent })

        script("listing", BUSY)
        val device = open(population)
        assertEquals(listOf("no", "yes"), device.promotedModel()?.classes)
        for ((row, name) in listOf("no", "yes").withIndex()) {
            val prediction = device.predict(example(row))!!
            assertClose(mapOf("" to vector.tensor("expected").row(row)), mapOf("" to prediction.output), 1e-4)
            val negated = inputs.getValue("x").row(row).floats.let { FloatArray(2) { at -> -it[at] } }
            assertEquals(Tensor.of(negated), prediction.outputs["output_1"])
            assertEquals(name, prediction.className)
        }
        val partial = Example { put("x", inputs.getValue("x").row(0)) }
        assertContains(assertFailsWith<DataException> { device.predict(partial) }.message!!, "ids")

        promoted = "null"
        assertNull(device.promotedModel())
        assertNull(device.predict(example(0)))
        assertTrue(folder.resolve("models").walk().none { it.isFile })
    }

    @Test
    fun `a model with an encoding predicts for a raw record`() = test {
        val case = parseJson(vectorFile("graphs.json").readText()).jsonObject.list("encoded").first().jsonObject
        promote(1, "encoded", case)
        val device = open(population).apply { promotedModel() }
        for ((row, record) in case.list("records").map { it.jsonObject }.withIndex()) {
            val prediction = device.predict(Example { record.keys.forEach { put(it, record.text(it)) } })!!
            assertClose(mapOf("" to case.tensor("expected").row(row)), mapOf("" to prediction.output), 1e-4)
        }
    }

    @Test
    fun `a damaged model is fetched again, and having none while the host is away is a failure`() = test {
        script("listing", BUSY)
        assertTrue(assertFailsWith<HostException> { open(population).promotedModel() }.isTemporary)
        promote(1)
        val file = open(population).promotedModel()!!.file
        val content = file.readBytes().also { file.writeText("damaged") }
        assertEquals(content.asList(), open(population).promotedModel()!!.file.readBytes().asList())
    }
}
