package org.edgesdk.client

import kotlinx.coroutines.CompletableDeferred
import kotlinx.coroutines.async
import kotlinx.coroutines.cancelAndJoin
import kotlinx.coroutines.delay
import kotlinx.coroutines.flow.first
import kotlinx.coroutines.launch
import mockwebserver3.MockResponse
import mockwebserver3.SocketEffect
import org.edgesdk.Activity
import org.edgesdk.BundleException
import org.edgesdk.Departure
import org.edgesdk.DeviceOptions
import org.edgesdk.HostException
import org.edgesdk.PrivacyException
import org.edgesdk.PrivacyPolicy
import org.edgesdk.RefusedException
import org.edgesdk.Resource
import org.edgesdk.ResourceException
import org.edgesdk.Stop
import org.edgesdk.StorageException
import org.edgesdk.protocol.Cause
import org.edgesdk.protocol.Report.Outcome
import kotlin.test.Test
import kotlin.test.assertContains
import kotlin.test.assertEquals
import kotlin.test.assertFailsWith
import kotlin.test.assertIs
import kotlin.test.assertNotEquals
import kotlin.test.assertTrue
import kotlin.time.Duration.Companion.seconds

private const val NOISY =
    """{"privacy": {"mode": "local", "clip_norm": 1, "noise_multiplier": 2, "max_participations": 2}}"""

/** The ε at δ = 1e-6 of a Gaussian mechanism with μ = 1, which is one update of [NOISY]. */
private const val ONE_UPDATE = 4.8866

internal class JobLoopTest : MockHost() {
    @Test
    fun `a ticket gets one update and one charge, through losses, a restart and a host that asks again`() = test {
        serve("linear", keys = NOISY)
        script("reports", MockResponse.Builder().onResponseStart(SocketEffect.ShutdownConnection).build(), BUSY)
        assertEquals(Stop.HostAway(60.seconds, "full"), open().train())
        script("check-in", task("t0"))
        val device = open()
        assertEquals(Stop.Finished(), device.run())
        assertEquals(4, uploads.size)
        assertEquals(1, seen("reports").map { it.body }.toSet().size)
        assertEquals(ONE_UPDATE, device.privacySpent().epsilon, 1e-3)
    }

    @Test
    fun `a host that goes on giving tasks gets no more updates than the budget allows`() = test {
        serve("linear", rounds = 4, keys = NOISY)
        open().run()
        assertEquals(listOf(Outcome.DONE, Outcome.DONE, Outcome.DECLINED, Outcome.DECLINED), reports.map { it.outcome })
    }

    @Test
    fun `an answer that is refused, damaged, cleared or under an old policy is reported lost, and not made again`() =
        test {
            serve("linear", rounds = 4)
            script("reports", refusal("bad_update", 422))
            script("reports", ::honest)
            val losses = listOf<suspend () -> Unit>(
                { folder.resolve("tensors").listFiles()!!.single().writeText("damaged") },
                { open().examples.apply { clear() }.addAll(examples(4)) },
                {},
            )
            for (lose in losses) {
                script("reports", BUSY)
                assertIs<Stop.HostAway>(open().train())
                lose()
                script("reports", ::honest)
            }
            val device = open(options = DeviceOptions(policy = PrivacyPolicy.ANY_TERMS.copy(rawStatistics = false)))
            device.run()
            val expected = (0..3).flatMap { listOf("t$it" to null, "t$it" to Cause.ANSWER_LOST) }
            assertEquals(expected, reports.map { it.ticket to it.error })
            assertEquals(4, device.privacySpent().unprotected)
        }

    @Test
    fun `a late answer keeps its charge`() = test {
        serve("linear", keys = NOISY)
        script("reports", refusal("stale_ticket"))
        script("check-in", task("t0"), reply("""{"status": "retired"}"""))
        val device = open()
        assertEquals(Stop.Retired, device.run())
        assertEquals(0 to 1, device.status.value.run { updates to late })
        assertEquals(ONE_UPDATE, device.privacySpent().epsilon, 1e-3)
    }

    @Test
    fun `a stored policy declines a job before its weights are fetched, until it is lifted`() = test {
        serve("linear")
        assertFailsWith<PrivacyException> { open(options = DeviceOptions(policy = PrivacyPolicy())).run() }
        assertFailsWith<PrivacyException> { open().run() }
        assertEquals(1 to 0, seen("blobs").size to seen("check-in").size)
        assertEquals(Stop.Finished(), open(options = DeviceOptions(policy = PrivacyPolicy.ANY_TERMS)).run())
    }

    @Test
    fun `a bundle that is altered, or signed by another, is never trained`() = test {
        serve("linear")
        repeat(3) { script("blobs", reply("something else")) }
        assertFailsWith<BundleException> { open().run() }
        assertFailsWith<BundleException> { open(link().dropLast(64) + "ab".repeat(32)).run() }
        assertEquals(0, seen("check-in").size)
    }

    @Test
    fun `weights of another model are refused`() = test {
        serve("linear")
        val task = """{"ticket": "t", "version": 1, "lr": 0.1}"""
        script("check-in", reply("""{"status": "task", "task": $task, "weights": ${blob(ByteArray(40))}}"""))
        assertFailsWith<HostException> { open().run() }
        assertEquals(0, uploads.size)
    }

    @Test
    fun `it outlasts a rotated link, a host restored from a backup, and a captive portal`() = test {
        serve("linear", rounds = 2)
        script("reports", BUSY)
        open().train()
        script("devices", refusal("bad_token", 401))
        script("check-in", reply("<html>Sign in</html>"), refusal("bad_token", 401))
        assertEquals(Stop.Finished(), open().run())
        assertEquals(1, seen("devices").map { it.body }.toSet().size)
        assertEquals(listOf("1", "2", "3"), seen("check-in").map { it.headers["Edge-Session"]!!.take(1) }.distinct())
    }

    @Test
    fun `an ineligible device stands by, fetches no weights, and runs no task that it is given all the same`() = test {
        serve("linear", keys = """{"eligibility": {"attributes": {"locale": ["en"]}}}""")
        script("stand-by", task("t0"))
        val device = open().apply { attributes = mapOf("locale" to "fr-FR") }
        assertEquals(Stop.NoWork(60.seconds), device.train())
        assertContains(device.status.value.whyIdle.getValue("job"), "fr-FR")
        assertEquals(1 to 0, seen("blobs").size to uploads.size)
        device.attributes = mapOf("locale" to "en-GB")
        assertEquals(Stop.Finished(), device.train())
        assertEquals(emptyMap(), device.status.value.whyIdle)
    }

    @Test
    fun `a job that needs more memory than is free is refused before its weights, and the host hears why`() = test {
        serve("linear", keys = """{"memory": 900000000000}""")
        val refusal = assertFailsWith<ResourceException> { open().apply { freeMemory = { 1000 } }.train() }
        assertEquals(Resource.MEMORY to 900_000_000_000, refusal.resource to refusal.needed)
        assertEquals(1, seen("blobs").size)
        assertEquals("too_little_memory", seen("stand-by").single().url.pathSegments.last())
        val roomy = DeviceOptions(maxMemory = refusal.needed, maxDisk = 100)
        assertEquals(Resource.DISK, assertFailsWith<ResourceException> { open(options = roomy).train() }.resource)
        assertEquals(Stop.Finished(), open(options = DeviceOptions(maxMemory = refusal.needed, threads = 2)).train())
    }

    @Test
    fun `memory is what is free and held, within the limit of every control group above the process`() {
        val files = mapOf(
            "proc/self/status" to "RssAnon:\t 300 kB\n",
            "proc/self/cgroup" to "0::/slice/app\n",
            "sys/fs/cgroup/slice/app/memory.max" to "max\n",
            "sys/fs/cgroup/slice/memory.max" to "500000\n",
        )
        for ((name, text) in files) folder.resolve(name).apply { parentFile.mkdirs() }.writeText(text)
        assertEquals(listOf(307_201L, 500_000L), listOf(1L, 900_000L).map { usableMemory(it, folder) })
    }

    @Test
    fun `cancelling in mid-task stores and sends nothing`() = test {
        val trainer = """{"name": "t", "type": "Trainer.DLTrainer", "args": {"epoch": 100000, "batch_size": 1,
            "shuffle": false, "lr": 0.01, "transforms": {"pre": [], "post": []}}}"""
        serve("linear", keys = """{"plan": {"components": [$trainer], "executors": {"train": "t"}, "trainer": "t"}}""")
        val device = open()
        val training = launch { device.run() }
        device.status.first { it.activity is Activity.Working }
        training.cancelAndJoin()
        assertEquals(Activity.Stopped, device.status.value.activity)
        assertEquals(0L to 0, device.privacySpent().unprotected to uploads.size)
    }

    @Test
    fun `leaving stops the training, and erases all but the ledger and, after a private task, the id`() = test {
        serve("linear", keys = NOISY)
        val device = open()
        val isSending = CompletableDeferred<Unit>()
        script("reports") { BUSY.also { isSending.complete(Unit) } }
        val training = async { device.run() }
        isSending.await()
        assertEquals(Departure(isHeard = true, keepsId = true), device.leave())
        assertEquals(Stop.Left, training.await())
        assertEquals(emptyList(), listOf("blobs", "tensors").flatMap { folder.resolve(it).list()!!.asList() })
        assertEquals(ONE_UPDATE, device.privacySpent().epsilon, 1e-3)
        device.run()
        assertEquals(1, seen("devices").map { it.body }.toSet().size)
    }

    @Test
    fun `leaving goes ahead while the host is away, and an open job's device comes back as a new one`() = test {
        serve("linear")
        val device = open().apply { run() }
        script("leave", BUSY)
        assertEquals(Departure(isHeard = false, keepsId = false), device.leave())
        script("devices", refusal("revoked", 403))
        assertEquals("revoked", assertFailsWith<RefusedException> { device.run() }.code)
        assertNotEquals(seen("devices").first().body, seen("devices").last().body)
    }

    @Test
    fun `clearing the examples erases an unsent update, with no training under way`() = test {
        serve("linear")
        script("reports", BUSY)
        val device = open().apply { train() }
        assertTrue(folder.resolve("tensors").list()!!.isNotEmpty())
        device.examples.clear()
        while (folder.resolve("tensors").list()!!.isNotEmpty()) delay(10)
    }

    @Test
    fun `so does clearing a store that is damaged`() = test {
        serve("linear")
        script("reports", BUSY)
        open().train()
        folder.resolve("examples/examples.json").writeText("damaged")
        val examples = open().examples
        repeat(20) { assertFailsWith<StorageException> { examples.count() } }
        examples.clear()
        while (folder.resolve("tensors").list()!!.isNotEmpty()) delay(10)
    }
}
