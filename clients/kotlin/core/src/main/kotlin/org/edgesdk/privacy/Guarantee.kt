package org.edgesdk.privacy

import kotlinx.serialization.Serializable
import org.edgesdk.PrivacyMode
import org.edgesdk.Tensor
import org.edgesdk.secagg.SecureTerms
import kotlin.math.sqrt

/**
 * A job's privacy guarantee: its numbers, what one update costs, and what a device does to that update.
 *
 * It is decoded from the manifest's `privacy`. A number out of range is an [IllegalArgumentException] that names it.
 */
@Serializable(with = GuaranteeSerializer::class)
internal sealed interface Guarantee {
    val mode: PrivacyMode

    /** The bound on the L2 norm of one update, or under DP-SGD of one example's gradient. */
    val clipNorm: Double

    /** The terms of the secure sum that updates travel in, if they do. */
    val secureAggregation: SecureTerms? get() = null

    /** What one update adds to a ledger, or null if its cost has no bound. */
    val cost: Ledger?

    /** The most ε that the job can cost, at its own δ, or null if there is no such bound. */
    val ceiling: Double?

    /** Whether the job allows the update that brings the ledger to [charged], once its host has [accepted] so many. */
    fun allows(charged: Ledger, accepted: Int): Boolean

    /**
     * Clips, or clips and noises, a whole [update] in place. Nothing but its encoding may change it afterwards.
     *
     * The [exactBuffers] are left out of the clipping only if nobody adds noise, whatever a bundle says.
     */
    fun protect(update: Map<String, Tensor>, exactBuffers: Set<String> = emptySet())

    /** A guarantee of differential privacy. */
    sealed interface Noised : Guarantee {
        /** The noise's standard deviation, in clip norms. */
        val noiseMultiplier: Double
        val delta: Double
    }

    /** A guarantee for a device with all of its examples, whose budget a [PrivateLoss] can share. */
    sealed interface PerDevice : Noised

    /** A guarantee for which the device only clips, and trusts the host to noise each round's sum. */
    sealed interface TrustsHost : PerDevice {
        val maxParticipations: Int?

        /** The host limits participation, but a device counts too, since its owner agreed to only so many updates. */
        override fun allows(charged: Ledger, accepted: Int) = maxParticipations?.let { accepted < it } ?: true

        override fun protect(update: Map<String, Tensor>, exactBuffers: Set<String>) = update.values.clip(clipNorm)
    }

    /**
     * The device noises its own update, which holds even against the host. `Filter.DP`'s settled terms are these too.
     *
     * The clipped updates of two datasets can lie twice the clip norm apart, so one has μ = 2 / [noiseMultiplier].
     */
    data class Local(
        override val clipNorm: Double,
        override val noiseMultiplier: Double,
        override val delta: Double,
        val releases: Int,
    ) : PerDevice {
        init {
            requireSound()
            requireWithin("max_participations", releases, Limits.RELEASES)
        }

        override val mode get() = PrivacyMode.LOCAL
        override val cost = Ledger(releases = 1, muSquared = 4 / (noiseMultiplier * noiseMultiplier))
        override val ceiling get() = GaussianDp.epsilon(sqrt(releases * cost.muSquared), delta)

        /** The budget belongs to the device's data, so what earlier jobs noised locally counts against it too. */
        override fun allows(charged: Ledger, accepted: Int) = charged.muSquared fitsIn releases * cost.muSquared

        override fun protect(update: Map<String, Tensor>, exactBuffers: Set<String>) =
            GaussianMechanism(clipNorm, noiseMultiplier).privatize(update.values)
    }

    /** DP-FedAvg (McMahan et al., 2018). An update is told apart from zeros, so it has μ = 1 / [noiseMultiplier]. */
    data class Central(
        override val clipNorm: Double,
        override val noiseMultiplier: Double,
        override val delta: Double,
        val epsilon: Double? = null,
        override val maxParticipations: Int? = null,
        override val secureAggregation: SecureTerms? = null,
    ) : TrustsHost {
        init {
            requireSound()
            epsilon?.let { requireWithin("epsilon", it, Limits.MAGNITUDE) }
            maxParticipations?.let { requireWithin("max_participations", it, Limits.POSITIVE) }
        }

        override val mode get() = PrivacyMode.CENTRAL
        override val cost = Ledger(releases = 1, centralMuSquared = 1 / (noiseMultiplier * noiseMultiplier))
        override val ceiling
            get() = maxParticipations?.let { GaussianDp.epsilon(sqrt(it * cost.centralMuSquared), delta) } ?: epsilon
    }

    /** DP-FTRL (Kairouz et al., 2021). Every later round costs a little more, so only an [epsilon] gives it a price. */
    data class Ftrl(
        override val clipNorm: Double,
        override val noiseMultiplier: Double,
        override val delta: Double,
        val minSeparation: Int,
        val epsilon: Double? = null,
        override val maxParticipations: Int? = null,
        override val secureAggregation: SecureTerms? = null,
    ) : TrustsHost {
        init {
            requireSound()
            requireWithin("min_separation", minSeparation, Limits.POSITIVE)
            epsilon?.let { requireWithin("epsilon", it, Limits.MAGNITUDE) }
            maxParticipations?.let { requireWithin("max_participations", it, Limits.POSITIVE) }
        }

        override val mode get() = PrivacyMode.FTRL
        override val ceiling get() = epsilon
        override val cost by lazy {
            epsilon?.let { budget ->
                val price = CorrelatedNoise(minSeparation, maxParticipations ?: Int.MAX_VALUE).price { sensitivity ->
                    GaussianDp.epsilon(sensitivity / noiseMultiplier, delta) <= budget
                }
                Ledger(releases = 1, centralMuSquared = price / (noiseMultiplier * noiseMultiplier))
            }
        }
    }

    /** DP-SGD (Abadi et al., 2016), which protects single examples. A task is so many [steps] of [NoisyGradients]. */
    data class DpSgd(
        override val clipNorm: Double,
        override val noiseMultiplier: Double,
        override val delta: Double,
        val releases: Int,
        val sampleRate: Double,
        val steps: Int,
    ) : Noised {
        init {
            requireSound()
            requireWithin("max_participations", releases, Limits.RELEASES)
            requireWithin("steps", steps, Limits.POSITIVE)
        }

        override val mode get() = PrivacyMode.DP_SGD
        override val cost = costOf(tasks = 1)
        override val ceiling by lazy { costOf(releases.toLong()).epsilon(delta) }

        /** The noise of private scores. An example is either trained on or held back, so one charge covers both. */
        val scoreNoise by lazy { RenyiDp.noiseWithin { steps * RenyiDp.divergence(it, sampleRate, noiseMultiplier) } }

        /** The budget belongs to the device's data, so the DP-SGD steps of earlier jobs count against it too. */
        override fun allows(charged: Ledger, accepted: Int) =
            Ledger(steps = charged.steps).epsilon(delta) fitsIn ceiling

        /** Does nothing, since each step has had its noise. */
        override fun protect(update: Map<String, Tensor>, exactBuffers: Set<String>) = Unit

        private fun costOf(tasks: Long) =
            Ledger(releases = tasks, steps = listOf(Ledger.Steps(sampleRate, noiseMultiplier, tasks * steps)))
    }

    /** A secure sum alone, which has no ε. The device clips its update only so that it fits the sum's integers. */
    data class NoNoise(
        override val clipNorm: Double,
        override val secureAggregation: SecureTerms? = null,
    ) : Guarantee {
        init {
            requireWithin("clip_norm", clipNorm, Limits.MAGNITUDE)
        }

        override val mode get() = PrivacyMode.NONE
        override val cost get() = null
        override val ceiling get() = null

        override fun allows(charged: Ledger, accepted: Int) = true

        override fun protect(update: Map<String, Tensor>, exactBuffers: Set<String>) =
            (update - exactBuffers).values.clip(clipNorm)
    }
}

private fun Guarantee.Noised.requireSound() {
    requireWithin("clip_norm", clipNorm, Limits.MAGNITUDE)
    requireWithin("noise_multiplier", noiseMultiplier, Limits.MAGNITUDE)
    requireWithin("delta", delta, Limits.DELTA)
}
