package org.edgesdk.engine

import ai.onnxruntime.OrtException
import ai.onnxruntime.OrtSession
import org.edgesdk.Batch
import org.edgesdk.BundleException
import org.edgesdk.DType
import org.edgesdk.Tensor
import org.edgesdk.bundle.Bundle
import org.edgesdk.bundle.Program
import org.edgesdk.bundle.Role
import org.edgesdk.tensor.convertedTo
import org.edgesdk.tensor.elements
import org.edgesdk.tensor.fill
import org.edgesdk.tensor.heapTensor
import org.edgesdk.util.Content
import org.edgesdk.util.toByteArray
import java.io.Closeable
import java.util.IdentityHashMap
import kotlin.random.Random

/** The most that a file of weights may have beside its tensors. */
internal const val MAX_HEADER_BYTES = 17L shl 20

/** What a program made of a batch. The next call reuses the memory of the [predictions]. */
internal class Outcome(val means: Map<String, Double>, val predictions: Tensor?) {
    /** The other [means] are an objective's scalars. */
    val loss: Double get() = means.getValue("loss")
}

/**
 * A bundle's programs, as a model that trains. It serves one task at a time, and loads each program at its first use.
 *
 * The weights that it is given are all but the frozen ones. Stages that have the same file share one session.
 */
internal class Model(val bundle: Bundle, private val engine: Engine) : Closeable {
    private val manifest = bundle.manifest
    private val programs = IdentityHashMap<Program, LoadedProgram>()
    private val sessions = HashMap<String, OrtSession>()
    private val frozen = FrozenTensors(bundle)
    private val version = VersionBuffer()
    private var isClosed = false

    /** Returns the tensors in a version's file, in place of the last version's, or throws a `MalformedException`. */
    fun read(content: Content): Map<String, Tensor> = version.read(content, manifest.versionBytes + MAX_HEADER_BYTES)

    /**
     * The steps of one task.
     *
     * @param isAsRead whether the tensors that came from [read] are unchanged, and their file is still open. The steps
     *   then work in their memory, and [weights] restores them.
     */
    inner class Training(
        private val start: Map<String, Tensor>,
        lr: Double,
        private val random: Random,
        isAsRead: Boolean = false,
    ) {
        private val writable = if (isAsRead) version.heldOf(start) else emptySet()
        private val program = load(manifest.train).apply { start(start, lr, writable) }

        /** How many batches wait for the optimizer's next step. */
        var accumulated = 0
            private set

        /** Trains on [batch], or returns null if it has too few rows. */
        fun step(batch: Batch): Outcome? {
            if (batch.rows < manifest.train.minBatch) return null
            val outcome = program.on(batch, random)
            if (++accumulated == manifest.train.accumulationSteps) flush()
            return outcome
        }

        /** Makes a step of the batches that wait, if any do. An epoch ends with this. */
        fun flush() {
            if (accumulated > 0) program.descend()
            accumulated = 0
        }

        fun weights(): Map<String, Tensor> {
            program.vacate()
            if (writable.isNotEmpty()) version.restore()
            return program.weightsFrom(start)
        }
    }

    /** The steps of one task in two halves, between which DP-SGD clips and adds noise. */
    inner class SplitTraining(private val start: Map<String, Tensor>, lr: Double, private val random: Random) {
        private val split = checkNotNull(manifest.split) { "the bundle has no programs for DP-SGD" }
        private val gradient = load(split.gradient).apply { start(start) }
        private val descend = load(split.descend).apply { start(start, lr) }

        /** Returns one example's outcome and gradients, whose memory the next example reuses. */
        fun gradient(example: Batch): Pair<Outcome, Map<String, Tensor>> =
            gradient.on(example, random) to gradient.outputs(Role.GRADIENT)

        fun descend(gradients: Map<String, Tensor>) {
            descend.call(rows = 1, random) { slot -> gradients[slot.name].takeIf { slot.role == Role.GRADIENT } }
            gradient.start(weights())
        }

        fun weights(): Map<String, Tensor> = descend.weightsFrom(start)
    }

    /** Scores [batch]. A model that stays random gets the same draws in every call. */
    fun evaluate(weights: Map<String, Tensor>, batch: Batch): Outcome =
        load(manifest.evaluate).apply { start(weights) }.on(batch, Stream(seed = 0))

    /** Returns the totals of so many evaluated [rows], from the [inputs] of each role. */
    fun score(rows: Int, inputs: Map<Role, Map<String, Tensor?>>): Map<String, Tensor> {
        val program = load(checkNotNull(manifest.score))
        val count = heapTensor(DType.F32, emptyList()).fill { rows.toDouble() }
        program.call(rows, Stream(seed = 0)) { if (it.role == Role.ROWS) count else inputs[it.role]?.get(it.name) }
        return program.outputs(Role.TOTAL)
    }

    /** Loads the [wanted] programs, and frees the memory of all others. */
    @Synchronized
    fun holdOnly(wanted: List<Program>) {
        programs.keys.filter { held -> wanted.none { it === held } }.forEach { programs.remove(it)?.close() }
        val files = wanted.flatMap { it.stages }.map { it.files[Engine.NAME] }
        (sessions.keys - files.toSet()).forEach { sessions.remove(it)?.close() }
        wanted.forEach(::load)
    }

    @Synchronized
    override fun close() {
        isClosed = true
        holdOnly(emptyList())
        frozen.release()
    }

    @Synchronized
    private fun load(program: Program): LoadedProgram = programs.getOrPut(program) {
        check(!isClosed) { "the model is closed" }
        try {
            val files = program.stages.map {
                requireNotNull(it.files[Engine.NAME]) { "it has no program for ONNX Runtime" }
            }
            for (file in files.toSet()) {
                if (program === manifest.split?.gradient) requirePure(bundle.read(file))
                sessions.getOrPut(file) {
                    engine.load(bundle.read(file).toByteArray(), keepsMemory = !program.isStaged)
                }
            }
            LoadedProgram(program, files.map(sessions::getValue), engine, frozen)
        } catch (error: IllegalArgumentException) {
            throw cannotRun(error)
        } catch (error: OrtException) {
            throw cannotRun(error)
        }
    }

    private fun cannotRun(error: Exception): BundleException {
        val fix = "update ONNX Runtime, or ask the host's operator to package the job for onnx with this release"
        return BundleException("${bundle.file} cannot run here: ${error.message}; $fix", error)
    }

    private fun LoadedProgram.on(batch: Batch, random: Random): Outcome {
        call(batch.rows, random) { slot -> (if (slot.role == Role.LABEL) batch.labels else batch.features)[slot.name] }
        val means = outputs(Role.LOSS).mapValues { (_, mean) -> mean.elements[0] }
        return Outcome(means, outputs(Role.PREDICTION).values.firstOrNull())
    }

    /** Returns each tensor of [start] as it stands after a call, in its own type. */
    private fun LoadedProgram.weightsFrom(start: Map<String, Tensor>): Map<String, Tensor> {
        val changed = outputs(Role.WEIGHT)
        return start.mapValues { (name, old) -> changed[name]?.convertedTo(old.dtype) ?: old }
    }
}
