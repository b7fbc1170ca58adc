package org.edgesdk.pipeline

import kotlinx.serialization.json.JsonArray
import kotlinx.serialization.json.JsonElement
import kotlinx.serialization.json.JsonNull
import kotlinx.serialization.json.JsonObject
import kotlinx.serialization.json.JsonPrimitive
import kotlinx.serialization.json.booleanOrNull
import org.edgesdk.Arguments
import org.edgesdk.CompiledComponent
import org.edgesdk.Components
import org.edgesdk.ConfigException
import org.edgesdk.EventHandler
import org.edgesdk.Filter
import org.edgesdk.Metric
import org.edgesdk.PrivacyException
import org.edgesdk.bundle.MetricSpec
import org.edgesdk.bundle.Plan
import org.edgesdk.bundle.reference
import org.edgesdk.privacy.Guarantee
import org.edgesdk.privacy.PrivateLoss

/**
 * A plan's components, built and in their places, under the manifest's [privacy].
 *
 * The packager has checked the plan, but a device trusts no bundle with privacy, so it checks again all that bears on
 * that. It throws a [PrivacyException] for such a fault, and a [ConfigException] for any other.
 */
internal class Assembly(private val plan: Plan, privacy: Guarantee?, private val components: Components) {
    /** Every component, by name. */
    val built: Map<String, Any> = buildMap {
        for ((name, type, args) in plan.components) put(name, build(name, type, args, earlier = this))
    }

    private val noise: String? = findNoise()

    /** The job's guarantee, whether it comes from its `privacy` section or from `Filter.DP`. */
    val guarantee: Guarantee? = privacy ?: (built[noise] as LocalNoise?)?.guarantee

    /** What answers in the trainer's place, if the job is a pass of an analysis. */
    val tally: Tally? = built[plan.executors.train] as? Tally

    val trainer: Trainer = if (tally == null) placed("executors", plan.executors.train) else Trainer()

    /** The trainer whose batch size and transforms evaluation uses. */
    val evaluator: Trainer = (plan.executors.evaluate ?: plan.trainer)?.let { placed("executors", it) } ?: Trainer()

    val handlers: List<EventHandler> = plan.handlers.map { placed("handlers", it) }

    val inFilters: List<Filter> = plan.inFilters.map { placed("in_filters", it) }

    /** The out filters that come before any `Filter.DP`. */
    val outFilters: List<Filter> = plan.outFilters.takeWhile { it != noise }.map { placed("out_filters", it) }

    /** Those that come after it, and so may not change the update. */
    val lateFilters: List<Filter> = plan.outFilters.drop(outFilters.size + 1).map { placed("out_filters", it) }

    /** The terms on which a noised loss is sent, if one is. */
    val privateLoss: PrivateLoss? = (outFilters + lateFilters).filterIsInstance<StatsKeeper>()
        .firstNotNullOfOrNull { keeper -> keeper.privateLoss.takeIf { keeper in handlers } }

    init {
        if (privacy != null && noise != null) unsafe("Filter.DP cannot go with a privacy section")
        if (privateLoss != null && guarantee !is Guarantee.PerDevice) {
            unsafe("a `private` loss needs Filter.DP, or privacy mode local, central or ftrl")
        }
        // DP-SGD adds its noise inside the trainer, so nothing later could hide what another component had read.
        if (guarantee is Guarantee.DpSgd) {
            if (tally != null) unsafe("mode dp_sgd would add no noise to an analysis")
            (plan.inFilters + plan.outFilters + plan.handlers).find { built[it] !is StatsKeeper }
                ?.let { unsafe("under mode dp_sgd, '${it.take(80)}' could carry examples around the noise") }
        }
    }

    /** Builds one of the app's own metrics. */
    fun metric(spec: MetricSpec): Metric =
        (build(spec.name, "Metric.${spec.type}", spec.args, emptyMap()) as? Metric)?.takeIf { it.size in 1..MAX_TOTALS }
            ?: throw ConfigException("Metric.${spec.type} should be a Metric with 1 to $MAX_TOTALS totals; mend it")

    private fun build(name: String, type: String, args: JsonObject, earlier: Map<String, Any>): Any {
        val own = components.types[type]
        val builtIn = BuiltIn.types[type]
        val arguments by lazy { Arguments(args.mapValues { it.value.toValue(earlier) }) }
        if (own == null && builtIn == null && type.substringBefore('.') !in setOf("Optimizer", "Loss")) {
            throw ConfigException("the job needs '${type.take(80)}', which this app lacks; register it in Components")
        }
        return try {
            own?.invoke(arguments) ?: builtIn?.invoke(args, earlier) ?: CompiledComponent(type, name, arguments)
        } catch (error: Exception) {
            val problem = "the job's component '${name.take(80)}' (${type.take(80)}) cannot be built"
            throw ConfigException("$problem: ${error.message}; $REMEDY", error)
        }
    }

    private fun findNoise(): String? {
        val names = built.filterValues { it is LocalNoise }.keys
        if (names.size > 1) unsafe("it has ${names.size} of Filter.DP, and a job has one budget")
        return names.singleOrNull()?.also { name ->
            if (name in plan.inFilters) unsafe("Filter.DP in `in_filters` would protect nothing")
            if (plan.outFilters.count { it == name } != 1) unsafe("Filter.DP must be in `out_filters` exactly once")
        }
    }

    private inline fun <reified T> placed(place: String, name: String): T = built[name] as? T
        ?: throw ConfigException("this device cannot use '${name.take(80)}' in the job's `$place`; $REMEDY")

    private fun unsafe(problem: String): Nothing = throw PrivacyException("the job is not safe: $problem; $REMEDY")

    private companion object {
        const val MAX_TOTALS = 1 shl 18
        const val REMEDY = "ask the host's operator to mend the train config"
    }
}

private fun JsonElement.toValue(earlier: Map<String, Any>): Any? = reference?.let(earlier::getValue) ?: when (this) {
    JsonNull -> null
    is JsonObject -> mapValues { it.value.toValue(earlier) }
    is JsonArray -> map { it.toValue(earlier) }
    is JsonPrimitive -> if (isString) content else booleanOrNull ?: content.toLongOrNull() ?: content.toDouble()
}
