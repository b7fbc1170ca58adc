package org.edgesdk.engine

import ai.onnxruntime.OrtException
import kotlinx.coroutines.cancel
import kotlinx.coroutines.launch
import kotlinx.coroutines.runBlocking
import kotlinx.serialization.json.JsonObject
import org.edgesdk.Batch
import org.edgesdk.BundleException
import org.edgesdk.ConfigException
import org.edgesdk.PrivacyException
import org.edgesdk.Tensor
import org.edgesdk.bundle.Bundle
import org.edgesdk.pipeline.Pipeline
import org.edgesdk.testing.assertClose
import org.edgesdk.testing.bundleAt
import org.edgesdk.testing.bundleOf
import org.edgesdk.testing.filesOf
import org.edgesdk.testing.flag
import org.edgesdk.testing.int
import org.edgesdk.testing.obj
import org.edgesdk.testing.repository
import org.edgesdk.testing.startingWeights
import org.edgesdk.testing.tensor
import org.edgesdk.testing.text
import org.edgesdk.testing.toBatch
import org.edgesdk.testing.vectors
import org.edgesdk.util.decodeJson
import org.junit.jupiter.api.TestFactory
import kotlin.random.Random
import kotlin.test.Test
import kotlin.test.assertContains
import kotlin.test.assertEquals
import kotlin.test.assertFailsWith
import kotlin.test.assertIs
import kotlin.test.assertTrue

class EngineTest {
    @TestFactory
    fun `each bundle passes its self-test`() = listOf("valid", "optional").flatMap { group ->
        vectors("bundles", group) { selfTest(bundleAt(it.text("file"))) }
    }

    @TestFactory
    fun `a wrong answer fails it`() = listOf("bundles", "metrics").flatMap { file ->
        vectors(file, "failing") { case: JsonObject ->
            val bundle = bundleAt(case.text("file"))
            assertContains(assertFailsWith<BundleException> { selfTest(bundle) }.message!!, "is off by")
        }
    }

    @TestFactory
    fun `a stream has its draws`() = vectors("synthetic", "streams") { case ->
        val stream = Stream(case.int("seed"))
        assertEquals(case.tensor("draws"), Tensor.of(FloatArray(case.tensor("draws").size) { stream.nextFloat() }))
    }

    @TestFactory
    fun `a synthetic batch follows the formula`() = vectors("synthetic", "batches") { case ->
        val manifest = bundleAt(case.text("bundle")).manifest
        val batch = Stream(case.int("seed")).batch(manifest, case.int("rows"), case.flag("blank"))
        assertEquals(case.obj("batch").toBatch(), batch)
    }

    @TestFactory
    fun `synthetic labels lie in their range`() = vectors("synthetic", "labels") { case ->
        val draws = case.tensor("draws").floats
        val given = object : Random() {
            override fun nextBits(bitCount: Int) = (draws.get() * (1 shl bitCount)).toInt()
        }
        val labels = given.label(decodeJson(case.obj("label")), case.tensor("expected").shape)
        assertClose(mapOf("y" to case.tensor("expected")), mapOf("y" to labels))
    }

    @Test
    fun `a signed file that is nonsense is a typed error`() {
        val files = filesOf("dp-sgd")
        val swapped = files.getValue("evaluate.onnx")
        for (name in listOf("train.onnx", "gradient.onnx", "self_test.json", Bundle.WEIGHTS, Bundle.FROZEN)) {
            val whole = files.getValue(name)
            for (content in listOf(ByteArray(0), whole.copyOf(whole.size / 2), swapped)) {
                val bundle = bundleOf(if (name == "train.onnx") "linear" else "dp-sgd", files = mapOf(name to content))
                assertFailsWith<BundleException>(name) { selfTest(bundle) }
            }
        }
    }

    @Test
    fun `DP-SGD refuses a gradient program that could remember`() {
        fun field(tag: Int, content: ByteArray) = byteArrayOf(tag.toByte(), content.size.toByte()) + content
        val draw = field(0x0A, field(0x22, "RandomUniform".encodeToByteArray()))
        val loop = field(0x0A, field(0x22, "Scan".encodeToByteArray()) + field(0x2A, field(0x32, draw)))
        for (node in listOf(draw, loop)) {
            val program = filesOf("dp-sgd").getValue("gradient.onnx") + field(0x3A, node)
            val pipeline = Pipeline(bundleOf("dp-sgd", files = mapOf("gradient.onnx" to program)))
            assertContains(assertFailsWith<PrivacyException> { pipeline.load() }.message!!, "RandomUniform")
        }
    }

    @Test
    fun `the pure operators are the Python device's`() {
        val source = repository.resolve("device_runtime/engines/onnx.py").readText()
        val listed = source.substringAfter("PURE_OPERATORS = frozenset(").split("\"\"\"")[1]
        assertEquals(listed.split(Regex("\\s+")).toSet(), PURE_OPERATORS)
    }

    @Test
    fun `cancelling reaches the runtime, and spares the next call`(): Unit = runBlocking {
        val engine = Engine()
        val bundle = bundleAt("bundles/linear.edge")
        val batch: Batch = Stream(0).batch(bundle.manifest, rows = 2, blank = false)
        Model(bundle, engine).use { model ->
            var thrown: Throwable? = null
            launch {
                engine.cancellable {
                    cancel()
                    thrown = runCatching { model.evaluate(bundle.startingWeights, batch) }.exceptionOrNull()
                }
            }.join()
            assertContains(assertIs<OrtException>(thrown).message!!, "terminate")
            assertTrue(engine.cancellable { model.evaluate(bundle.startingWeights, batch) }.loss > 0)
        }
    }

    @Test
    fun `a program that names a file is refused`() {
        fun field(tag: Int, content: ByteArray) = byteArrayOf(tag.toByte(), content.size.toByte()) + content
        val entry = field(0x0A, "location".encodeToByteArray()) + field(0x12, "pom.xml".encodeToByteArray())
        val program = filesOf("dp-sgd").getValue("descend.onnx") + field(0x3A, field(0x2A, field(0x6A, entry)))
        val pipeline = Pipeline(bundleOf("dp-sgd", files = mapOf("descend.onnx" to program)))
        assertContains(assertFailsWith<PrivacyException> { pipeline.load() }.message!!, "would read a file")
    }

    @Test
    fun `a JVM does not start the runtime with its telemetry on`() {
        val error = assertFailsWith<ConfigException> { Telemetry.turnOff(isSet = false) }
        assertContains(error.message!!, "ORT_DISABLE_TELEMETRY=1")
    }

    private fun selfTest(bundle: Bundle) = Pipeline(bundle).load().use { runBlocking { it.selfTest() } }
}
