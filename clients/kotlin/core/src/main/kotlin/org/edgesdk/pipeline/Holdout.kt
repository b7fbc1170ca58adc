package org.edgesdk.pipeline

import org.edgesdk.DType
import org.edgesdk.Tensor
import org.edgesdk.bundle.HoldoutRule
import org.edgesdk.data.Dataset
import org.edgesdk.data.Fitted
import org.edgesdk.tensor.copyFrom
import org.edgesdk.tensor.heapTensor
import org.edgesdk.tensor.replaceFloats
import java.nio.ByteBuffer
import java.nio.ByteOrder
import java.security.MessageDigest
import kotlin.math.floor

/**
 * A device's [examples], split into those that it trains on and those that it scores versions on.
 *
 * An example is held back if a hash of its features falls below the [share], so it stays on its side when other rows or
 * its label change. Where that does not hold, the device keeps notes, so that it never scores what it has trained on.
 *
 * By time, the latest examples are held back, but for those that tie with one that trains, or that are no later than one
 * that has been trained on. Examples with no times are taken to be in order.
 *
 * Under DP-SGD it [isStrict]: no example may move another, so neither copies nor the app's test examples count.
 */
internal class Holdout(
    val examples: Fitted,
    private val share: Double,
    private val rule: HoldoutRule,
    private val isStrict: Boolean = false,
) {
    private val all = examples.train
    private val ownTest = examples.test.takeUnless { isStrict }
    private val isSplit = share > 0 && ownTest == null
    private val fingerprints by lazy { all.fingerprints() }

    private val times = examples.times.takeIf { isSplit && rule == HoldoutRule.TIME }
    private val trainable = maxOf(all.size - floor(share * all.size + 0.5).toInt(), 1)

    /** The latest time that trains, if nothing has been trained on before. */
    private val cut = times?.sorted()?.getOrNull(trainable - 1) ?: Double.NEGATIVE_INFINITY

    /** The rows that are held back, if nothing has been trained on before. */
    val held: Set<Int> = if (!isSplit) {
        emptySet()
    } else if (rule == HoldoutRule.TIME) {
        all.indices.filterTo(LinkedHashSet()) { if (times == null) it >= trainable else times[it] > cut }
    } else {
        val copies = HashMap<UInt, Int>()
        all.indices.filterTo(LinkedHashSet()) { row ->
            val draw = when (rule) {
                HoldoutRule.ROW -> (row + 1).toUInt() * GOLDEN

                // Further copies are split like any others, or some common inputs would never be trained on.
                else -> fingerprints[row].let {
                    val copy = if (isStrict) 1 else (copies[it] ?: 0) + 1
                    copies[it] = copy
                    it + maxOf(copy - COPIES_KEPT_TOGETHER, 0).toUInt() * GOLDEN
                }
            }
            draw.toDouble() / (1L shl 32) < share
        }
    }

    val train: Dataset = if (isSplit) all.select(all.indices - held) else all

    /** Returns the examples to train on. They include any latest that the [notes] say can no longer be scored. */
    fun train(notes: Map<String, Tensor>): Dataset =
        if (times ==
            null
        ) {
            train
        } else {
            notes.until().let { until -> all.select(all.indices.filter { times[it] <= until }) }
        }

    /** Returns the examples to score, given the [notes] of earlier training. */
    fun test(notes: Map<String, Tensor>): Dataset {
        val (trained, until) = notes.trained() to notes.until()
        fun isUnseen(row: Int) = if (times == null) fingerprints[row].toLong() !in trained else times[row] > until
        return ownTest ?: all.select(held.filter { TRAINED_ON_ALL !in notes && isUnseen(it) })
    }

    /** Returns the [notes] to keep once a task has trained on [train]. */
    fun afterTraining(notes: Map<String, Tensor>): Map<String, Tensor> = when {
        share == 0.0 -> notes

        !isSplit -> notes + (TRAINED_ON_ALL to Tensor.of(booleanArrayOf(true), emptyList()))

        // A device's state holds no float64, so the note has that number's bits.
        times != null -> notes + (TRAINED_UNTIL to Tensor.of(longArrayOf(notes.until().toBits())))

        rule != HoldoutRule.CONTENT -> {
            val trained = notes.trained() + (all.indices - held).map { fingerprints[it].toLong() }
            notes + (TRAINED to Tensor.of(trained.toLongArray()))
        }

        else -> notes
    }

    private fun Map<String, Tensor>.until(): Double =
        maxOf(cut, get(TRAINED_UNTIL)?.let { Double.fromBits(it.toLongArray().first()) } ?: cut)

    private fun Map<String, Tensor>.trained(): Set<Long> =
        get(TRAINED)?.takeIf { it.dtype == DType.I64 }?.toLongArray()?.toSet().orEmpty()

    /** Returns the sum, over each example's features as float32, of the first four bytes of each one's SHA-256. */
    private fun Dataset.fingerprints(): List<UInt> {
        val digest = MessageDigest.getInstance("SHA-256")
        return List(size) { row ->
            features.values.sumOf { column ->
                val bytes = column.bytesOf(row)
                val shape = listOf(bytes.remaining() / column.dtype.bytes)
                val floats = heapTensor(DType.F32, shape).copyFrom(Tensor(column.dtype, shape, bytes))
                floats.replaceFloats { _, value -> if (value == 0f) 0f else value } // This turns −0 into 0.
                digest.update(floats.buffer)
                ByteBuffer.wrap(digest.digest()).order(ByteOrder.LITTLE_ENDIAN).int.toUInt()
            }
        }
    }

    private companion object {
        const val GOLDEN = 2_654_435_761u
        const val COPIES_KEPT_TOGETHER = 4
        const val TRAINED = "trained"
        const val TRAINED_ON_ALL = "trained_on_all"
        const val TRAINED_UNTIL = "trained_until"
    }
}
