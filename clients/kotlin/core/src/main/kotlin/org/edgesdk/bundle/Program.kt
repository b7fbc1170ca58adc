package org.edgesdk.bundle

import kotlinx.serialization.SerialName
import kotlinx.serialization.Serializable
import kotlinx.serialization.Transient
import kotlinx.serialization.json.JsonPrimitive
import kotlinx.serialization.json.intOrNull
import org.edgesdk.DType

/** What a slot holds. */
@Serializable
internal enum class Role {
    @SerialName("weight")
    WEIGHT,

    @SerialName("state")
    STATE,

    @SerialName("feature")
    FEATURE,

    @SerialName("label")
    LABEL,

    @SerialName("hyperparameter")
    HYPERPARAMETER,

    @SerialName("random")
    RANDOM,

    @SerialName("activation")
    ACTIVATION,

    @SerialName("loss")
    LOSS,

    @SerialName("prediction")
    PREDICTION,

    @SerialName("gradient")
    GRADIENT,

    @SerialName("target")
    TARGET,

    @SerialName("rows")
    ROWS,

    @SerialName("total")
    TOTAL,
    ;

    /** Whether an output replaces the input of the same name, for later stages and later calls. */
    val isCarried: Boolean get() = this == WEIGHT || this == STATE
}

/**
 * One input or output of a stage.
 *
 * @property initial what a state is filled with when a task starts.
 * @property table the weight of which this holds only the touched rows or, in an activation, the indices to look up.
 */
@Serializable
internal data class Slot(
    val role: Role,
    val name: String,
    private val shape: List<JsonPrimitive>,
    val dtype: DType,
    val initial: Double = 0.0,
    val table: String? = null,
) {
    /** The size of each axis: a number, or the name `batch`, that of a free length, or `any`. */
    @Transient
    val sizes: List<Any> = shape.map {
        if (it.isString) it.content else requireNotNull(it.intOrNull?.takeIf { size -> size >= 0 }) { "a size is $it" }
    }

    /** What the slots that hold one value have in common, in whichever stage they are. */
    @Transient
    val key: Pair<Role, String> = role to name

    @Transient
    private val fixedShape = sizes.filterIsInstance<Int>().takeIf { it.size == sizes.size }

    init {
        val isSpecial = (role == Role.TOTAL && dtype == DType.F64) || (role == Role.WEIGHT && dtype in NARROW)
        requireOfModel(if (isSpecial) DType.BOOL else dtype, sizes.filterIsInstance<Int>())
    }

    /** Returns the shape in a batch of so many [rows], with [ANY_SIZE] where neither they nor [lengths] decide. */
    fun shapeFor(rows: Int, lengths: Map<String, Int> = emptyMap()): List<Int> =
        fixedShape ?: sizes.map { it as? Int ?: if (it == "batch") rows else lengths[it] ?: ANY_SIZE }

    /** Whether it goes from one stage to a later one as the engine made it. */
    val isPassed: Boolean get() = role == Role.ACTIVATION && table == null

    override fun toString(): String = "the ${role.name.lowercase()} '${name.take(80)}'"
}

internal const val ANY_SIZE = -1

/** The types that only the parts of a frozen weight have. */
private val NARROW = setOf(DType.I8, DType.U8, DType.I16, DType.F16)

/** The sizes that a program takes along an axis of sequences. */
@Serializable
internal data class FreeLength(val min: Int, val max: Int) {
    init {
        require(min in 1..max) { "a free length's min should be from 1 to its max" }
    }
}

/** A pure function, with a file for each engine. */
@Serializable
internal data class Stage(val files: Map<String, String>, val inputs: List<Slot>, val outputs: List<Slot>) {
    init {
        require(outputs.distinctBy { it.key }.size == outputs.size) { "a stage gives one value twice" }
    }

    /** Whether it needs no batch, and only changes weights and state. */
    val isOptimizer: Boolean get() = (inputs + outputs).all { it.role.isCarried || it.role == Role.HYPERPARAMETER }
}

/**
 * Stages that one call runs in turn, on from [minBatch] to [maxBatch] rows.
 *
 * @property accumulationSteps how many batches make a step. If it is over 1, the last stage is the optimizer's, and no
 *   call runs it.
 */
@Serializable
internal data class Program(
    val stages: List<Stage>,
    val minBatch: Int,
    val maxBatch: Int,
    val accumulationSteps: Int = 1,
    val lengths: Map<String, FreeLength> = emptyMap(),
) {
    /** What a call takes from outside, each value once, in the order in which the stages first read them. */
    @Transient
    val inputs: List<Slot> = stages.flatMap { it.inputs }.withoutActivations()

    @Transient
    val outputs: List<Slot> = stages.flatMap { it.outputs }.withoutActivations()

    /** Whether it was cut into stages to save memory, so that one stage's memory should be freed for the next. */
    @Transient
    val isStaged: Boolean = stages.any { stage -> stage.outputs.any(Slot::isPassed) }

    init {
        require(stages.isNotEmpty()) { "a program has no stage" }
        require(minBatch >= 1 && maxBatch >= 1) { "a program's batches should have at least one row" }
        require(stages.distinctBy { it.files.keys }.size == 1) { "a program's stages are for different engines" }
        require(accumulationSteps >= 1) { "a step should take at least one batch" }
        require(accumulationSteps == 1 || (stages.size > 1 && stages.last().isOptimizer)) {
            "a program that accumulates should end with a stage of the optimizer alone"
        }
        val named = (inputs + outputs).flatMap { it.sizes }.filterIsInstance<String>() - lengths.keys
        require(
            named.all {
                it == "batch" || it == "any"
            },
        ) { "a size should be a number, \"batch\", \"any\" or one of the lengths" }
        val given = HashSet<Pair<Role, String>>()
        for (stage in stages) {
            val unmade = stage.inputs.find { it.role == Role.ACTIVATION && it.key !in given }
            require(unmade == null) { "no earlier stage gives $unmade" }
            stage.outputs.mapTo(given) { it.key }
        }
    }
}

/** The training step in two halves, between which DP-SGD clips and adds noise. */
@Serializable
internal data class SplitStep(val gradient: Program, val descend: Program) {
    init {
        val changed = gradient.outputs.find { it.role.isCarried }
        require(changed == null) { "the gradient program may change nothing, and changes $changed" }
    }
}

private fun List<Slot>.withoutActivations() = filter { it.role != Role.ACTIVATION }.distinctBy { it.key }
