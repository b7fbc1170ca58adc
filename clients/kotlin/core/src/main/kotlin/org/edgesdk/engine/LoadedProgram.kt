package org.edgesdk.engine

import ai.onnxruntime.OnnxTensor
import ai.onnxruntime.OrtSession
import org.edgesdk.DType
import org.edgesdk.DataException
import org.edgesdk.Tensor
import org.edgesdk.bundle.ANY_SIZE
import org.edgesdk.bundle.Program
import org.edgesdk.bundle.Role
import org.edgesdk.bundle.Slot
import org.edgesdk.bundle.Stage
import org.edgesdk.tensor.copyFrom
import org.edgesdk.tensor.fill
import org.edgesdk.tensor.isFloat
import org.edgesdk.tensor.replaceFloats
import java.io.Closeable
import kotlin.random.Random

/**
 * One program on the engine, given a session for each stage, and all the memory that its values need.
 *
 * A weight or a state has two cells. A stage reads one and writes the other, and then they change places, so a step
 * allocates and copies nothing of the model's size. An activation is freed after its last reader, and a program in
 * stages has only one stage's [frozen] tensors in memory.
 */
internal class LoadedProgram(
    private val spec: Program,
    sessions: List<OrtSession>,
    private val engine: Engine,
    private val frozen: FrozenTensors,
) : Closeable {
    private val lookups = spec.stages.flatMap { it.outputs }.filter { it.role == Role.ACTIVATION && !it.isPassed }

    /** What the stages read. Only a carried output or a lookup comes back here, so no other can reach a later call. */
    private val table =
        (spec.inputs + spec.outputs.filter { it.role.isCarried } + lookups).associate { it.key to Register() }
    private val results = spec.outputs.filterNot { it.role.isCarried }.associate { it.key to Register() }
    private val activations = HashMap<String, OnnxTensor>()
    private val written = spec.outputs.mapTo(HashSet()) { it.key }

    /** The last stage that reads or gives each activation. */
    private val lastUses = spec.stages.flatMap { stage ->
        (stage.inputs + stage.outputs).filter(Slot::isPassed).map { it.name to stage }
    }.toMap()

    private val stages = spec.stages.zip(sessions, ::WiredStage)
    private val optimizer = stages.last().takeIf { spec.accumulationSteps > 1 }
    private val perTask = spec.inputs.filter { (it.role.isCarried || it.role == Role.HYPERPARAMETER) && !it.isFrozen }
        .filter { it.table == null }
    private val embeddings = spec.inputs.filter { it.table != null }.groupBy { checkNotNull(it.table) }
        .mapValues { (name, holders) -> Embedding(name, holders) }
    private val perCall = spec.inputs.filterNot { it.role.isCarried || it.role == Role.HYPERPARAMETER }
    private var lent = emptyList<Register>()
    private var isClosed = false

    /** Begins a task from [weights], with fresh optimizer state. Until [vacate], it overwrites the [writable] ones. */
    @Synchronized
    fun start(weights: Map<String, Tensor>, lr: Double = 0.0, writable: Set<String> = emptySet()) {
        val isLent = { slot: Slot -> slot.role == Role.WEIGHT && slot.name in writable && slot.key in written }
        lent = perTask.filter(isLent).map { table.getValue(it.key) }
        embeddings.values.forEach { it.start(weights) }
        for (slot in perTask) {
            val cell = table.getValue(slot.key).rewind()
            when {
                slot.role == Role.WEIGHT -> cell.set(
                    slot.fitted(weights[slot.name], rows = 0),
                    slot.dtype,
                    isLent(slot),
                )

                slot.role == Role.STATE -> cell.fillWith(slot, slot.initial)

                slot.name == "lr" -> cell.fillWith(slot, lr)

                else -> throw DataException("$slot is unknown to this release; update the app")
            }
        }
    }

    /** Moves the weights out of the memory that [start] was lent. */
    @Synchronized
    fun vacate() = lent.forEach(Register::vacate)

    /** Runs the stages on so many [rows], with each input that is not [random] or the task's from [valueOf]. */
    @Synchronized
    fun call(rows: Int, random: Random, valueOf: (Slot) -> Tensor?) {
        if (rows !in 1..spec.maxBatch) {
            throw DataException(
                "a batch has $rows rows, but the program takes 1 to ${spec.maxBatch}; mend the transform",
            )
        }
        val lengths = lengthsIn(valueOf)
        for (slot in perCall) {
            val cell = table.getValue(slot.key).front
            if (slot.role == Role.RANDOM) {
                cell.reserve(DType.F32, slot.shapeFor(rows, lengths)).replaceFloats { _, _ -> random.nextFloat() }
            } else {
                cell.set(slot.fitted(valueOf(slot), rows, lengths), slot.dtype)
            }
        }
        try {
            for (stage in stages) if (stage !== optimizer) stage.run(rows, lengths)
        } finally {
            activations.values.forEach(OnnxTensor::close)
            activations.clear()
        }
    }

    /** Returns the size of each free length, from the first input that has it. */
    private fun lengthsIn(valueOf: (Slot) -> Tensor?): Map<String, Int> = spec.lengths.mapValues { (name, limits) ->
        val slot = perCall.find { it.role != Role.RANDOM && name in it.sizes } ?: return@mapValues limits.min
        valueOf(slot)?.shape?.getOrNull(slot.sizes.indexOf(name))?.takeIf { it in limits.min..limits.max }
            ?: throw DataException("$slot should have a length from ${limits.min} to ${limits.max}; mend the transform")
    }

    /** Runs the optimizer's stage, on the gradients that calls have accumulated. */
    @Synchronized
    fun descend() {
        optimizer?.run(rows = 0)
    }

    /** Returns the latest outputs of a [role], by name. Their memory is reused by later calls. */
    fun outputs(role: Role): Map<String, Tensor> = buildMap {
        for (slot in spec.outputs) {
            if (slot.role != role) continue
            val value = registerOf(slot).front.tensor
            put(slot.name, embeddings[slot.table]?.whole(value) ?: checkNotNull(value))
        }
    }

    @Synchronized
    override fun close() {
        isClosed = true
        (table.values + results.values).forEach(Register::close)
    }

    private fun registerOf(output: Slot) = (
        if (output.role.isCarried ||
            output in lookups
        ) {
            table
        } else {
            results
        }
        ).getValue(output.key)

    private val Slot.isFrozen get() = role == Role.WEIGHT && name in frozen.places && key !in written

    private inner class WiredStage(stage: Stage, private val session: OrtSession) {
        private val inputs = session.inputNames.zip(stage.inputs).map { (name, it) -> Triple(name, it, table[it.key]) }
        private val mapped = stage.inputs.filter { it.isFrozen }.map { it to table.getValue(it.key) }
        private val outputs = session.outputNames.zip(stage.outputs)
        private val passed = outputs.filter { (_, slot) -> slot.isPassed }.toMap()
        private val writes = outputs.filter {
            it.first !in passed
        }.map { (name, it) -> Triple(name, it, registerOf(it)) }
        private val located = writes.filter { it.second in lookups }.map { (_, slot, register) -> slot to register }
        private val spent = lastUses.filterValues { it === stage }.keys

        init {
            val isAsListed = session.numInputs.toInt() == stage.inputs.size &&
                session.numOutputs.toInt() == stage.outputs.size &&
                passed.keys.none { it in session.inputNames } && // Such an activation would outlive its input's memory.
                mapped.all { (slot, _) -> frozen.places.getValue(slot.name).shape == slot.shapeFor(0) }
            require(isAsListed) { "a program's slots are not those that the manifest lists" }
        }

        fun run(rows: Int, lengths: Map<String, Int> = emptyMap()) {
            check(!isClosed) { "the program is closed" }
            for ((slot, register) in mapped) register.front.set(frozen[slot.name], slot.dtype)
            val given = inputs.associate { (name, slot, register) ->
                name to (register?.front?.onnx ?: activations.getValue(slot.name))
            }
            val targets = writes.associate { (name, slot, register) ->
                val cell = if (slot.role.isCarried) register.back else register.front
                name to Engine.Output(cell, slot.dtype, slot.shapeFor(rows, lengths))
            }
            for ((name, value) in engine.run(session, given, targets, passed.keys)) {
                activations.put(passed.getValue(name).name, value)?.close()
            }
            for ((_, slot, register) in writes) if (slot.role.isCarried) register.swap()
            for ((slot, register) in located) embeddings[slot.table]?.locate(checkNotNull(register.front.tensor))
            for (name in spent) activations.remove(name)?.close()
            if (spec.isStaged) frozen.release()
        }
    }

    /** A table that is trained by row, and the weight and the states that are [holders] of its touched rows. */
    private inner class Embedding(private val name: String, private val holders: List<Slot>) {
        private val memory = Cell()
        private lateinit var touched: TouchedRows

        fun start(weights: Map<String, Tensor>) {
            touched = TouchedRows(name, weights[name] ?: throw DataException("the weight '$name' is missing"))
        }

        fun locate(indices: Tensor) {
            val new = touched.locate(indices).ifEmpty { return }
            for (slot in holders) {
                table.getValue(slot.key).apply { touched.grow(slot, front.tensor, new, back) }.swap()
            }
        }

        fun whole(trained: Tensor?): Tensor = touched.whole(trained, memory)
    }

    /** Two cells. Only the first ever holds a caller's tensor. */
    private class Register : Closeable {
        private val first = Cell()
        var front = first
        var back = Cell()

        fun swap() {
            front = back.also { back = front }
        }

        fun rewind(): Cell = first.also { if (front !== it) swap() }

        fun vacate() {
            val value = front.tensor?.takeIf { front === first } ?: return
            back.reserve(value.dtype, value.shape).copyFrom(value)
            swap()
        }

        override fun close() {
            front.close()
            back.close()
        }
    }
}

private fun Cell.fillWith(slot: Slot, value: Double) {
    val tensor = reserve(slot.dtype, slot.shapeFor(0))
    if (slot.dtype == DType.F32) tensor.replaceFloats { _, _ -> value.toFloat() } else tensor.fill { value }
}

/** Returns [value] if the slot can take it in a batch of so many [rows]. No float is taken for an integer. */
private fun Slot.fitted(value: Tensor?, rows: Int, lengths: Map<String, Int> = emptyMap()): Tensor {
    val shape = shapeFor(rows, lengths).mapIndexed { axis, size ->
        if (size == ANY_SIZE) value?.shape?.getOrNull(axis) ?: size else size
    }
    if (value != null && value.shape == shape && (dtype.isFloat || !value.dtype.isFloat)) return value
    throw DataException(
        "$this is ${value ?: "missing"}, but the program takes ${dtype.label} $shape; mend the transform",
    )
}
