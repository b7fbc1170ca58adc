package org.edgesdk.engine

import kotlinx.serialization.Serializable
import org.edgesdk.Batch
import org.edgesdk.DType
import org.edgesdk.Tensor
import org.edgesdk.bundle.checking
import org.edgesdk.bundle.within
import org.edgesdk.privacy.brief
import org.edgesdk.tensor.elements
import org.edgesdk.tensor.replaceFloats
import org.edgesdk.util.decodeJson
import org.edgesdk.util.region
import org.edgesdk.util.toByteArray
import kotlin.math.pow
import kotlin.math.sqrt

/**
 * PyTorch's answers on synthetic batches. A runtime can give a right loss beside a wrong gradient, and say nothing.
 *
 * Each answer of each of the [cases] must be right in one of its trials. Rounding can tip a ReLU over its kink, but
 * that is chance, and does not spoil the same answer every time, as a wrong rule would.
 */
@Serializable
internal class SelfTest(private val cases: List<List<Trial>>, private val score: ScoreTrial? = null) {
    /** A step at [lr] for each of the [rows]. A [split] one runs DP-SGD's two programs, on the rows' mean gradient. */
    @Serializable
    class Trial(
        val seed: Int,
        val lr: Double,
        val rows: List<Int>,
        val lengths: Map<String, List<Int>> = emptyMap(),
        val blank: Boolean = false,
        val split: Boolean = false,
        val expected: Map<String, Expected> = emptyMap(),
    )

    @Serializable
    class ScoreTrial(val rows: Int, val lengths: Map<String, Int> = emptyMap(), val expected: Map<String, Expected>)

    /** Some elements of an answer, and the most that the root mean square of their errors may be. */
    @Serializable
    class Expected(val sample: List<Double>, val tolerance: Double)

    private fun faultOf(model: Model): String? = cases.firstNotNullOfOrNull { model.faultIn(it) } ?: when {
        model.bundle.manifest.score == null -> null
        score == null -> "its score program has no trial"
        else -> model.attempt(score).faults.values.firstOrNull()
    }

    companion object {
        private const val FILE = "self_test.json"

        /** Returns the first way in which [model] fails its bundle's self-test, or null if it passes. */
        fun faultOf(model: Model): String? = checking(model.bundle.file) {
            within(FILE) { decodeJson<SelfTest>(model.bundle.read(FILE).toByteArray().decodeToString()) }
        }.faultOf(model)
    }
}

/** Marks a trial's answers as they come, since their memory is soon reused. */
private class Marks(private val expected: Map<String, SelfTest.Expected>) {
    val right = HashSet<String>()
    val faults = expected.mapValuesTo(LinkedHashMap()) { "it does not give the ${it.key}" }

    fun mark(name: String, size: Int, valueAt: (Int) -> Double) {
        val answer = expected[name]?.takeIf { it.sample.size <= size } ?: return
        val squares = answer.sample.mapIndexed { at, value -> (valueAt((at * STRIDE % size).toInt()) - value).pow(2) }
        val error = if (squares.isEmpty()) 0.0 else sqrt(squares.average())
        if (error <= answer.tolerance) {
            right += name
            faults -= name
        } else {
            faults[name] = "it is off by ${error.brief()} in the $name, where ${answer.tolerance.brief()} is allowed"
        }
    }

    fun mark(name: String, value: Double) = mark(name, 1) { value }

    fun mark(name: String, tensor: Tensor) = mark(name, tensor.size, tensor.elements::get)

    private companion object {
        const val STRIDE = 2_654_435_761L
    }
}

private fun Model.faultIn(case: List<SelfTest.Trial>): String? {
    var lasting: Map<String, String>? = null
    for (trial in case) {
        val marks = attempt(trial)
        lasting = (lasting ?: marks.faults) - marks.right
        if (lasting.isEmpty()) return null
    }
    return lasting?.values?.first() ?: "a case has no trial"
}

private fun Model.attempt(trial: SelfTest.ScoreTrial) = Marks(trial.expected).apply {
    val totals = score(trial.rows, Stream(seed = 0).evaluation(bundle.manifest, trial.rows, trial.lengths))
    for ((name, total) in totals) mark(name, total)
}

private fun Model.attempt(trial: SelfTest.Trial) = Marks(trial.expected).also { marks ->
    val start = bundle.local + bundle.startingWeights(::read)
    val data = Stream(trial.seed)
    val batches = trial.rows.mapIndexed { step, rows ->
        data.batch(bundle.manifest, rows, trial.blank, trial.lengths.mapValues { it.value[step] })
    }
    val draws = Stream(trial.seed + 128)
    val trained = if (trial.split) {
        SplitTraining(start, trial.lr, draws).apply { trainOn(batches, marks) }.weights()
    } else {
        val outcome = evaluate(start, batches.first())
        marks.mark("evaluation loss", outcome.loss)
        val all = outcome.predictions?.elements
        marks.mark("predictions", all?.size ?: 0) { at -> all?.get(at)?.takeUnless(Double::isInfinite) ?: 0.0 }
        Training(start, trial.lr, draws, isAsRead = true).apply {
            batches.forEachIndexed { at, batch ->
                marks.mark("loss of step ${at + 1}", step(batch)?.loss ?: Double.NaN)
                if (at % 2 == 1 || at == batches.lastIndex) flush()
            }
        }.weights()
    }
    for ((name, tensor) in trained) {
        val (old, new) = listOf(start.getValue(name).elements, tensor.elements)
        marks.mark("update of $name", new.size) { new[it] - old[it] }
    }
}

/** The first gradient is marked too, since Adam would hide a wrong scale. */
private fun Model.SplitTraining.trainOn(batches: List<Batch>, marks: Marks) {
    val mean = HashMap<String, Tensor>()
    batches.forEachIndexed { step, batch ->
        val losses = List(batch.rows) { row ->
            val (outcome, gradients) = gradient(Batch(batch.features.row(row), batch.labels.row(row)))
            for ((name, gradient) in gradients) {
                val values = gradient.floats
                mean.getOrPut(name) { Tensor.zeros(DType.F32, gradient.shape) }
                    .replaceFloats { index, sum -> (if (row == 0) 0f else sum) + values[index] / batch.rows }
            }
            outcome.loss
        }
        marks.mark("loss of step ${step + 1}", losses.average())
        if (step == 0) for ((name, gradient) in mean) marks.mark("gradient of $name", gradient)
        descend(mean)
    }
}

private fun Map<String, Tensor>.row(index: Int) = mapValues { (_, tensor) ->
    val bytes = tensor.byteSize / tensor.shape.first()
    Tensor(tensor.dtype, listOf(1) + tensor.shape.drop(1), tensor.buffer.region(index * bytes, bytes))
}
