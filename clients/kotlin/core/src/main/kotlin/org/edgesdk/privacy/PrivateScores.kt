package org.edgesdk.privacy

import kotlinx.serialization.Serializable
import org.edgesdk.Tensor
import org.edgesdk.tensor.elements
import kotlin.math.max
import kotlin.math.sqrt

/**
 * Private evaluation: a device's scores as one more tensor of its update, which is masked and noised with the rest.
 *
 * @property share the scores' share of the squared clip norm, and so of the budget.
 * @property metrics the loss comes first.
 */
@Serializable
internal data class PrivateScores(val share: Double, val metrics: List<Bounded>) {
    init {
        requireWithin("share", share, 0.001..0.9)
        require(metrics.size in 1..MAX_METRICS) { "private_scores: should have 1 to $MAX_METRICS metrics" }
    }

    /** A sum and its weight become their ratio, clamped to [bounds]. Any other totals are so many counts. */
    @Serializable
    data class Bounded(val name: String, val bounds: List<Double>?, val size: Int) {
        init {
            require(size in 1..MAX_SIZE && bounds?.let { it.size == 2 && it[0] < it[1] && size == 1 } != false) {
                "private_scores: a metric's bounds or size are out of range"
            }
        }

        fun coordinates(totals: Tensor, examples: Int): List<Double> {
            val own = totals.elements
            if (bounds != null) {
                val (low, high) = bounds
                val ratio = (own[0] / own[1]).takeUnless(Double::isNaN) ?: high
                return listOf(2 * (ratio.coerceIn(low, high) - low) / (high - low) - 1)
            }
            val counts = List(size) { own[it] / (examples * sqrt(COUNTS_PER_EXAMPLE)) }
            val norm = sqrt(counts.sumOf { it * it })
            return counts.map { if (norm.isFinite()) it / max(norm, 1.0) else 0.0 }
        }
    }

    val size: Int get() = 1 + metrics.sumOf { it.size }

    /** Returns a vector of norm at most 1: a mark that the device has scored, and then each metric's coordinates. */
    fun vector(totals: Map<String, Tensor>, examples: Int): List<Double> {
        if (examples == 0 || !(totals.getValue(metrics.first().name).elements[1] > 0)) return List(size) { 0.0 }
        val coordinates = listOf(1.0) + metrics.flatMap { it.coordinates(totals.getValue(it.name), examples) }
        return coordinates.map { it / sqrt(1.0 + metrics.size) }
    }

    /** Under DP-SGD, returns the sum of each held-back example's vector, with the noise that the task has paid for. */
    fun noisedSum(vectors: List<List<Double>>, guarantee: Guarantee.DpSgd): FloatArray {
        val sums = LongArray(size)
        for (vector in vectors) {
            val grid = Grid(sqrt(vector.sumOf { it * it }), clipNorm = 1.0)
            vector.forEachIndexed { at, value -> sums[at] += grid.wholeSteps(value) }
        }
        val mechanism = GaussianMechanism(clipNorm = 1.0, guarantee.scoreNoise)
        return FloatArray(size) { mechanism.noised(sums[it]) }
    }

    /** Clips the scores and the rest of an [update] apart, in place, so that together they lie within the norm. */
    fun clip(update: Map<String, Tensor>, clipNorm: Double) {
        (update - NAME).values.clip(clipNorm * sqrt(1 - share))
        listOf(update.getValue(NAME)).clip(clipNorm * sqrt(share))
    }

    companion object {
        const val NAME = ".scores"
        private const val MAX_METRICS = 64
        private const val MAX_SIZE = 1 shl 16
        private const val COUNTS_PER_EXAMPLE = 3.0
    }
}
