package org.edgesdk.privacy

import kotlin.math.PI
import kotlin.math.abs
import kotlin.math.exp
import kotlin.math.ln
import kotlin.math.ln1p
import kotlin.math.max
import kotlin.math.min
import kotlin.math.sqrt

/**
 * Exact accounting for Gaussian noise without sampling (Dong et al., 2019).
 *
 * A release has μ = sensitivity / noise deviation, and μ² adds across releases. The whole is (ε, δ)-private for
 * δ(ε) = Φ(μ/2 − ε/μ) − e^ε Φ(−μ/2 − ε/μ).
 */
internal object GaussianDp {
    /** Returns the least ε at which a release with this [mu] is (ε, [delta])-private, rounded up. */
    fun epsilon(mu: Double, delta: Double): Double {
        if (mu == 0.0 || delta(mu, 0.0) <= delta) return 0.0
        var low = 0.0
        var high = 1.0
        while (!(delta(mu, high) <= delta)) {
            low = high
            high *= 2
            if (high.isInfinite()) return high
        }
        while (true) {
            val middle = low + (high - low) / 2
            if (middle <= low || middle >= high) return high
            if (delta(mu, middle) <= delta) high = middle else low = middle
        }
    }

    private fun delta(mu: Double, epsilon: Double): Double {
        val upper = mu / 2 - epsilon / mu
        val tail = density(upper) * millsRatio(abs(upper))
        // e^ε overflows long before the product does, so use e^ε φ(upper − μ) = φ(upper).
        return (if (upper < 0) tail else 1 - tail) - density(upper) * millsRatio(mu / 2 + epsilon / mu)
    }

    private fun density(x: Double) = exp(-x * x / 2) / sqrt(2 * PI)

    /** Returns Φ(−x) / φ(x) for x ≥ 0: by Taylor's series near zero, and by Laplace's continued fraction beyond. */
    private fun millsRatio(x: Double): Double {
        var nested = 0.0
        if (x < 2) {
            for (n in 40 downTo 1) nested = x * x / (2 * n + 1) * (1 + nested)
            return 0.5 / density(x) - x * (1 + nested)
        }
        for (n in 120 downTo 1) nested = n / (x + nested)
        return 1 / (x + nested)
    }
}

/** Rényi accounting, for Gaussian noise on a Poisson sample (Mironov, Talwar and Zhang, 2019). */
internal object RenyiDp {
    /** The least noise multiplier. Below it the integral needs too many points, and one step costs an ε over 50. */
    const val LEAST_NOISE = 0.1

    private val ORDERS = (11..109).map { it / 10.0 } + ((11..63) + listOf(128, 256, 512, 1024)).map(Int::toDouble)

    /** Returns the ε of a mechanism with this [divergence] at each order (Canonne, Kamath and Steinke, 2020). */
    fun epsilon(delta: Double, divergence: (order: Double) -> Double): Double {
        val spent = ORDERS.associateWith(divergence)
        if (spent.values.all { it == 0.0 }) return 0.0
        return max(0.0, spent.minOf { (order, total) -> total + ln1p(-1 / order) - ln(delta * order) / (order - 1) })
    }

    /** Returns the least Gaussian noise that costs no more, at any order, than a mechanism with this [divergence]. */
    fun noiseWithin(divergence: (order: Double) -> Double): Double =
        sqrt(ORDERS.maxOf { it / (2 * max(divergence(it), Limits.MAGNITUDE.start)) })

    /**
     * Returns the divergence of one step, from E[(1 − q + q·exp((2x − 1) / 2σ²))^order] over x ~ N(0, σ²).
     *
     * The integrand is analytic and falls off like a Gaussian, so at this spacing a plain sum is exact to rounding.
     */
    fun divergence(order: Double, sampleRate: Double, sigma: Double): Double {
        val variance = sigma * sigma
        val spacing = min(sigma, variance) / 3
        val leftOut = ln1p(-sampleRate)
        val taken = ln(sampleRate)
        var moment = Double.NEGATIVE_INFINITY
        var mass = Double.NEGATIVE_INFINITY
        for (point in 0..((order + 24 * sigma) / spacing).toInt()) {
            val x = point * spacing - 12 * sigma
            val density = -x * x / (2 * variance)
            moment = logAdd(moment, density + order * logAdd(leftOut, taken + (x - 0.5) / variance))
            mass = logAdd(mass, density)
        }
        return max(moment - mass, 0.0) / (order - 1)
    }

    private fun logAdd(a: Double, b: Double) = max(a, b) + ln1p(exp(-abs(a - b)))
}
