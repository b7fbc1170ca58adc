package org.edgesdk.pipeline

import kotlinx.serialization.Serializable
import org.edgesdk.Tensor
import org.edgesdk.data.Dataset
import org.edgesdk.data.NO_AMOUNT
import org.edgesdk.tensor.elements
import kotlin.math.max
import kotlin.math.min
import kotlin.math.sqrt

private const val MAX_COUNTS = 1 shl 22
private const val NIBBLES = 16

/** `Executor.Tally`, which answers an analysis. Its counts leave as any update does: clipped, masked and noised. */
@Serializable
internal class Tally(private val questions: List<Question>) {
    init {
        require(questions.sumOf { it.size } <= MAX_COUNTS) { "`questions` ask for more than $MAX_COUNTS counts" }
    }

    /** Returns the answers to all the questions, end to end. */
    fun count(records: Dataset): Tensor {
        val cells = records.takeIf { it.size > 0 }?.run { batch(indices).features.values.single().elements }
        val width = (cells?.size ?: 0) / max(records.size, 1)
        val answers = questions.flatMap { question ->
            question.answer(records.size) { row, at -> checkNotNull(cells)[row * width + at] }
        }
        return Tensor.of(FloatArray(answers.size) { answers[it].toFloat() })
    }

    companion object {
        const val TYPE = "Executor.Tally"
    }
}

/**
 * One question about the place [at] of each record. Its [type] says which of the other properties count.
 *
 * @property most the most records that a device counts in full. With none, a count is 1 if any record adds to it.
 */
@Serializable
internal class Question(
    private val type: String,
    private val at: Int,
    private val weight: Double,
    private val most: Int? = null,
    private val edges: List<Double> = emptyList(),
    private val bounds: List<Double> = listOf(0.0, 1.0),
    private val buckets: Int = 1,
    private val hashes: List<Int> = emptyList(),
    private val wanted: List<Int> = emptyList(),
    private val gains: List<Double> = emptyList(),
    private val bytes: Int = 0,
) {
    init {
        require(buckets > 0 && bytes >= 0 && bounds.size == 2) { "a question is out of range" }
    }

    val size: Long
        get() = when (type) {
            "bins", "size" -> edges.size + 1L
            "moments" -> 2L
            "buckets" -> buckets.toLong()
            "values" -> hashes.size + 1L
            "spelling" -> 2L * NIBBLES * wanted.size * bytes
            else -> throw IllegalArgumentException("this library knows no question of type '${type.take(80)}'")
        }

    fun answer(rows: Int, read: (row: Int, at: Int) -> Double): List<Double> {
        val counts = DoubleArray(size.toInt())
        repeat(rows) { row -> counts.add(rows) { read(row, at + it) } }
        val bounded = counts.map { count -> most?.let { count / max(rows, it) } ?: min(count, 1.0) }
        val scale = weight / max(sqrt(bounded.sumOf { it * it }), 1.0)
        return bounded.map { it * scale }
    }

    /** Counts one of so many [rows], whose numbers [read] gives from the question's place on. */
    private fun DoubleArray.add(rows: Int, read: (Int) -> Double) {
        val value = read(0)
        when (type) {
            "bins" -> this[edges.count { it <= value }] += 1.0
            "size" -> this[edges.count { it <= rows }] = 1.0
            "buckets" -> this[value.toInt() % buckets] += 1.0
            "values" -> this[hashes.indexOf(value.toInt()) + 1] += 1.0
            "moments" -> if (value != NO_AMOUNT) addMoments(value)
            else -> spell(wanted.indexOf(value.toInt() % buckets)) { read(it + 1).toInt() }
        }
    }

    private fun DoubleArray.addMoments(value: Double) {
        val (low, high) = bounds
        val centred = 2 * (min(max(value, low), high) - low) / (high - low) - 1
        this[0] += centred / sqrt(2.0)
        this[1] += (2 * centred * centred - 1) / sqrt(2.0)
    }

    private fun DoubleArray.spell(slot: Int, byteAt: (Int) -> Int) {
        if (slot < 0) return
        for (place in 0..<bytes) {
            val byte = byteAt(place)
            val first = (slot * bytes + place) * 2 * NIBBLES
            this[first + byte / NIBBLES] = gains[slot]
            this[first + NIBBLES + byte % NIBBLES] = gains[slot]
            if (byte == 0) break
        }
    }
}
