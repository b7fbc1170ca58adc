package org.edgesdk.pipeline

import kotlinx.coroutines.Job
import kotlinx.coroutines.launch
import kotlinx.coroutines.runBlocking
import org.edgesdk.Batch
import org.edgesdk.Components
import org.edgesdk.DType
import org.edgesdk.EventHandler
import org.edgesdk.Filter
import org.edgesdk.HostException
import org.edgesdk.Payload
import org.edgesdk.PrivacyException
import org.edgesdk.Tensor
import org.edgesdk.TrainingEvent
import org.edgesdk.bundle.Bundle
import org.edgesdk.data.Examples
import org.edgesdk.privacy.Ledger
import org.edgesdk.privacy.norm
import org.edgesdk.protocol.Cause
import org.edgesdk.protocol.IdleReason
import org.edgesdk.protocol.Report
import org.edgesdk.protocol.Report.Outcome
import org.edgesdk.protocol.Task
import org.edgesdk.tensor.Safetensors
import org.edgesdk.tensor.replaceFloats
import org.edgesdk.testing.answer
import org.edgesdk.testing.asExamples
import org.edgesdk.testing.assertClose
import org.edgesdk.testing.bundleOf
import org.edgesdk.testing.fileOf
import org.edgesdk.testing.startingWeights
import java.lang.management.BufferPoolMXBean
import java.lang.management.ManagementFactory
import kotlin.math.exp
import kotlin.math.sqrt
import kotlin.test.Test
import kotlin.test.assertContains
import kotlin.test.assertEquals
import kotlin.test.assertFailsWith
import kotlin.test.assertIs
import kotlin.test.assertNotEquals
import kotlin.test.assertSame
import kotlin.test.assertTrue

/** The jobs here are softmax regressions of two classes on two numbers, whose steps have a closed form. */
class TaskRunnerTest {
    private val task = Task("ticket", version = 1, lr = 1.0)
    private val zeros = linear(0f, 0f, 0f, 0f, 0f, 0f)

    /** From zeros each class has probability ½, so one step on these moves class 0 by ½ of (3, 4, 1). */
    private val examples = copies(4)
    private val step = linear(1.5f, 2f, -1.5f, -2f, 0.5f, -0.5f)

    @Test
    fun `filters run in order, and handlers hear each step`() {
        val heard = ArrayList<String>()
        fun listener(name: String) = Filter { payload, _ -> heard += "$name ${payload.kind}" }
        val components = Components {
            register("Own.scale") { args -> Filter { it, _ -> it.scale(args.double("factor")) } }
            register("Own.listen") { listener("job") }
            register("Own.hear") {
                EventHandler { event, _ ->
                    heard += "${(event as? TrainingEvent.Stepped)?.batch?.predictions ?: event}"
                }
            }
            firstFilter(listener("first"))
            lastFilter(listener("last"))
        }
        val places = """"in_filters": ["listen"], "out_filters": ["scale", "listen"], "handlers": ["hear"]"""
        val bundle = planned("linear", places, own("scale", """{"factor": 2}"""), own("listen"), own("hear"))
        val answer = Pipeline(bundle, components).answer(task, zeros, examples)

        assertClose(linear(3f, 4f, -3f, -4f, 1f, -1f), answer.tensors, 1e-6)
        val training = listOf("Started", "float32 [4, 2]", "Finished")
        assertEquals(listOf("first WEIGHTS", "job WEIGHTS") + training + "job UPDATE" + "last UPDATE", heard)
    }

    @Test
    fun `an argument may be infinite`() {
        var low = 0.0
        val components = Components {
            register("Own.clamp") { args -> Filter { _, _ -> }.also { low = args.double("low") } }
        }
        Pipeline(planned("linear", """"in_filters": ["clamp"]""", own("clamp", """{"low": -1e999}""")), components)
        assertEquals(Double.NEGATIVE_INFINITY, low)
    }

    @Test
    fun `a component's fault leaves as a code alone`() {
        val faults = mapOf<Cause, (Payload) -> Unit>(
            Cause.COMPONENT_FAILED to { TODO("a secret") },
            Cause.OUT_OF_MEMORY to { throw OutOfMemoryError() },
            Cause.DIVERGED to { it.scale(Double.NaN) },
            Cause.BAD_OUTPUT to { it.stats["x".repeat(65)] = 1.0 },
        )
        for ((cause, fault) in faults) {
            val components = Components { lastFilter { payload, _ -> fault(payload) } }
            val answer = Pipeline(bundleOf("linear"), components).answer(task, zeros, examples)
            assertEquals(Report("ticket", Outcome.FAILED, error = cause), answer.report)
            assertEquals(emptyMap(), answer.tensors)
            assertEquals(cause, answer.failure?.code)
        }
    }

    @Test
    fun `no filter of the job changes an update after its noise`() {
        val components = Components { register("Own.scale") { Filter { payload, _ -> payload.scale(100.0) } } }
        val terms = """{"clip_norm": 9, "noise_multiplier": 1e-8, "delta": 1e-6, "releases": 1, "epsilon": null}"""
        val noise = """{"name": "dp", "type": "Filter.DP", "args": $terms}"""
        val bundle = planned("linear", """"out_filters": ["dp", "scale"]""", noise, own("scale"))
        assertClose(step, Pipeline(bundle, components).answer(task, zeros, examples).tensors, 1e-4)
    }

    @Test
    fun `under privacy an app's filter cannot lengthen an update, and if it fails zeros leave`() {
        val longer = Components { lastFilter { payload, _ -> payload.scale(100.0) } }
        val clipped = Pipeline(bundleOf("central"), longer).answer(task, zeros, examples)
        assertEquals(0.05, clipped.tensors.values.norm(), 1e-6)

        val failing = Components { lastFilter { _, _ -> error("held back") } }
        val answer = Pipeline(bundleOf("local"), failing).answer(task, zeros, examples)
        assertClose(zeros, answer.tensors)
        assertEquals(0.0, answer.report.stats.getValue("loss"), 1e-4)
        assertEquals(Outcome.DONE to 1L, answer.report.outcome to answer.ledger.releases)
    }

    @Test
    fun `an app's own noise makes any job private, within its budget`() {
        val pipeline = Pipeline(bundleOf("linear"), Components { noise(epsilon = 3.0, releases = 2) })
        val first = pipeline.answer(task, zeros, examples)
        val second = pipeline.answer(task, zeros, examples, ledger = first.ledger)
        assertEquals(Report("ticket", Outcome.DONE), first.report)
        assertNotEquals(first.tensors, second.tensors)
        assertEquals(3.0, second.ledger.epsilon(1e-6), 1e-6)
        assertEquals(Outcome.DECLINED, pipeline.answer(task, zeros, examples, ledger = second.ledger).report.outcome)
    }

    @Test
    fun `DP-SGD clips each example, and noises each step`() {
        val pipeline = Pipeline(bundleOf("dp-sgd"))
        val slow = task.copy(lr = 0.001)
        val answer = pipeline.answer(slow, zeros, copies(1000))
        // Two steps each add 1,000 gradients of norm 0.05 and noise of deviation 0.05, and divide by a batch size of 4.
        val deviation = 0.001 * 0.05 * sqrt(2.0) / 4
        val expected = Payload(Payload.Kind.UPDATE, step).apply { scale(0.001 * 2 * 1000 * 0.05 / 4 / sqrt(13.0)) }
        assertClose(expected.tensors, answer.tensors, 7 * deviation)
        assertEquals(Report("ticket", Outcome.DONE), answer.report)
        assertEquals(listOf(Ledger.Steps(1.0, 1.0, 2)), answer.ledger.steps)

        val unreadable = pipeline.answer(slow, zeros, Examples.Arrays("nothing", emptyMap()), ledger = answer.ledger)
        assertEquals(Report("ticket", Outcome.DONE) to Cause.BAD_DATA, unreadable.report to unreadable.failure?.code)
        assertTrue(unreadable.tensors.values.norm() / deviation in 0.01..10.0)
        val spent = pipeline.answer(slow, zeros, examples, ledger = unreadable.ledger)
        assertEquals(Outcome.DECLINED, spent.report.outcome)
    }

    @Test
    fun `a job that could not keep its guarantee is refused`() {
        val components = Components { register("Own.hear") { EventHandler { _, _ -> } } }
        val terms = """{"clip_norm": 1, "noise_multiplier": 1, "delta": 1e-6, "releases": 1, "epsilon": null}"""
        val unsafe = listOf(
            planned("dp-sgd", """"handlers": ["hear"]""", own("hear")),
            bundleOf("dp-sgd", """{"holdout": 0.1}"""),
            planned("central", """"out_filters": ["dp"]""", """{"name": "dp", "type": "Filter.DP", "args": $terms}"""),
        )
        for (bundle in unsafe) assertFailsWith<PrivacyException> { Pipeline(bundle, components) }
    }

    @Test
    fun `a local tensor stays on the device, and carries over`() {
        val pipeline = Pipeline(withLocalBias("linear"))
        val first = pipeline.answer(task, zeros - "bias", examples)
        assertClose(step - "bias", first.tensors, 1e-6)
        assertClose(mapOf("local/bias" to step.getValue("bias")), first.kept, 1e-6)

        val bias = (0.5 + 1 / (1 + exp(1.0))).toFloat()
        val second = pipeline.answer(task, zeros - "bias", examples, first.kept)
        assertClose(mapOf("local/bias" to Tensor.of(floatArrayOf(bias, -bias))), second.kept, 1e-6)
        assertSame(first.kept, pipeline.answer(task, zeros - "bias", copies(0), first.kept).kept)
    }

    @Test
    fun `DP-SGD reads nothing that a bundle without it left`() {
        val large = Tensor.of(floatArrayOf(1000f, 1000f, 1000f, 1000f), listOf(2, 2))
        val left = mapOf("local/bias" to Tensor.of(floatArrayOf(1000f, 1000f)), "residual/weight" to large)
        val bundle = withLocalBias("dp-sgd", """, "compression": {"upload": "top_k", "fraction": 0.25}""")
        val own = Pipeline(bundle).answer(task, zeros - "bias", examples, left).kept - left.keys
        assertEquals(setOf("noised_local/bias", "noised_residual/weight"), own.keys)
        assertTrue(own.values.norm() < 1)
    }

    @Test
    fun `what top-k leaves out joins the next update`() {
        val pipeline = Pipeline(bundleOf("linear", """{"compression": {"upload": "top_k", "fraction": 0.34}}"""))
        fun Answer.residual() = kept.mapKeys { it.key.removePrefix("residual/") }
        val first = pipeline.answer(task, zeros, examples)
        assertEquals(setOf(".values", ".scales", ".lows", ".highs"), first.tensors.keys)
        assertClose(linear(1.5f, 0f, -1.5f, 0f, 0.5f, -0.5f), first.residual(), 1e-6)
        val second = pipeline.answer(task, zeros, examples, first.kept)
        assertClose(linear(0f, 2f, 0f, -2f, 1f, -1f), second.residual(), 1e-6)
    }

    @Test
    fun `no example is both trained on and scored`() {
        val pipeline = Pipeline(bundleOf("restless", """{"holdout": 0.5, "holdout_by": "content"}"""))
        val x = Tensor.of(FloatArray(120) { it / 120f }, listOf(40, 3))
        val batch = Batch(mapOf("x" to x), mapOf("y" to Tensor.zeros(DType.I64, listOf(40))))
        val weights = pipeline.bundle.startingWeights
        fun scored(kept: Map<String, Tensor>) =
            pipeline.answer(task.copy(kind = Task.Kind.EVALUATE), weights, batch.asExamples(), kept).report.examples!!

        val trained = pipeline.answer(task, weights, batch.asExamples())
        assertTrue(trained.report.examples in 1..39)
        assertEquals(40, trained.report.examples!! + scored(trained.kept))
        val onAll = pipeline.answer(task, weights, batch.asExamples(test = batch.asExamples()))
        assertEquals(40 to 0, onAll.report.examples to scored(onAll.kept))
    }

    @Test
    fun `only a device that would give its count stands by for its examples`() {
        fun readiness(bundle: Bundle, examples: Examples, vararg attributes: Pair<String, Any>) =
            Pipeline(bundle).load().use { runBlocking { it.readiness(examples, attributes.toMap()) } }
        fun Readiness.reason() = assertIs<Readiness.Idle>(this).reason

        assertEquals(Readiness.Fit(4), readiness(bundleOf("linear"), examples))
        assertEquals(IdleReason.TOO_FEW_EXAMPLES, readiness(bundleOf("linear"), copies(0)).reason())
        assertEquals(IdleReason.NO_LABELS, readiness(bundleOf("linear"), copies(3, label = -100)).reason())
        assertEquals(Readiness.Fit(0), readiness(bundleOf("central"), copies(0)))
        assertIs<Readiness.Unfit>(readiness(bundleOf("local"), copies(0)))
        assertContains(assertIs<Readiness.Unfit>(readiness(bundleOf("linear"), copies(3, label = 2))).text, "'y'")

        val choosy = """{"eligibility": {"min_examples": 4, "attributes": {"age": {"min": 18}}}}"""
        assertEquals(Readiness.Fit(4), readiness(bundleOf("linear", choosy), examples, "age" to 18))
        assertEquals(IdleReason.INELIGIBLE, readiness(bundleOf("linear", choosy), examples, "age" to 17).reason())
        assertEquals(IdleReason.INELIGIBLE, readiness(bundleOf("linear", choosy), copies(3), "age" to 18).reason())
        assertEquals(IdleReason.INELIGIBLE, readiness(bundleOf("central", choosy), examples, "age" to 18).reason())
    }

    @Test
    fun `a cancelled task stops within a batch and answers nothing, even under privacy`(): Unit = runBlocking {
        var steps = 0
        val job = Job()
        val components = Components {
            register("Own.hear") {
                EventHandler { event, _ -> if (event is TrainingEvent.Stepped && ++steps == 2) job.cancel() }
            }
        }
        Pipeline(planned("central", """"handlers": ["hear"]""", own("hear")), components).load().use { runner ->
            val answers = ArrayList<Answer>()
            launch(job) { answers += runner.run(task, fileOf(zeros), copies(400), emptyMap(), Ledger(), 0) }.join()
            assertEquals(2 to emptyList(), steps to answers.toList())
            val next = runner.run(task, fileOf(zeros), examples, emptyMap(), Ledger(), 0)
            assertEquals(0.05, next.tensors.values.norm(), 1e-6)
        }
    }

    @Test
    fun `later tasks have the same answer, and take no more direct memory`(): Unit = runBlocking {
        val pools = ManagementFactory.getPlatformMXBeans(BufferPoolMXBean::class.java)
        val weights = fileOf(zeros)
        Pipeline(bundleOf("linear")).load().use { runner ->
            val buffers = List(200) {
                assertClose(step, runner.run(task, weights, examples, emptyMap(), Ledger(), 0).tensors, 1e-6)
                pools.sumOf { it.count }
            }
            // The count is the whole process's. A task that left a buffer behind would raise it every time.
            assertTrue(buffers.zipWithNext().count { (before, after) -> after > before } < 10, "$buffers")
        }
    }

    @Test
    fun `weights that are not the job's are a typed error`(): Unit = runBlocking {
        Pipeline(bundleOf("linear")).load().use { runner ->
            for (file in listOf(fileOf(zeros - "bias"), fileOf(ByteArray(0)), fileOf(ByteArray(99) { 7 }))) {
                assertFailsWith<HostException> { runner.run(task, file, examples, emptyMap(), Ledger(), 0) }
            }
        }
    }

    private fun linear(vararg values: Float) = mapOf(
        "weight" to Tensor.of(values.copyOf(4), listOf(2, 2)),
        "bias" to Tensor.of(values.copyOfRange(4, 6)),
    )

    private fun copies(rows: Int, label: Long = 0): Examples {
        val x = Tensor.of(FloatArray(rows * 2) { 3f + it % 2 }, listOf(rows, 2))
        return Batch(mapOf("x" to x), mapOf("y" to Tensor.of(LongArray(rows) { label }))).asExamples()
    }

    private fun Payload.scale(factor: Double) =
        tensors.values.forEach { it.replaceFloats { _, x -> x * factor.toFloat() } }

    private fun own(name: String, args: String = "{}") = """{"name": "$name", "type": "Own.$name", "args": $args}"""

    private fun planned(bundle: String, places: String, vararg others: String): Bundle {
        val args = """{"epoch": 1, "batch_size": 4, "shuffle": false, "lr": 1, "transforms": {"pre": [], "post": []}}"""
        val components = listOf("""{"name": "trainer", "type": "Trainer.DLTrainer", "args": $args}""") + others
        return bundleOf(bundle, """{"plan": {"components": $components, "executors": {"train": "trainer"}, $places}}""")
    }

    private fun withLocalBias(bundle: String, moreKeys: String = ""): Bundle {
        val shared = """"dtype": "float32", "kind": "shared""""
        val weights = listOf(
            """{"name": "weight", "shape": [2, 2], $shared}""",
            """{"name": "bias", "shape": [2], $shared, "local": true}""",
        )
        val files = mapOf("local.safetensors" to zeros - "weight", Bundle.WEIGHTS to zeros - "bias")
            .mapValues { Safetensors(it.value).toByteArray() }
        return bundleOf(bundle, """{"weights": $weights$moreKeys}""", files)
    }
}
