package org.edgesdk.client

import ai.onnxruntime.OrtException
import ai.onnxruntime.OrtSession
import kotlinx.coroutines.sync.Mutex
import kotlinx.coroutines.sync.withLock
import org.edgesdk.BundleException
import org.edgesdk.DataException
import org.edgesdk.Example
import org.edgesdk.Prediction
import org.edgesdk.Tensor
import org.edgesdk.bundle.ANY_SIZE
import org.edgesdk.bundle.Encoding
import org.edgesdk.bundle.Feature
import org.edgesdk.bundle.Role
import org.edgesdk.bundle.Slot
import org.edgesdk.bundle.checking
import org.edgesdk.data.Fields
import org.edgesdk.engine.Cell
import org.edgesdk.engine.Engine
import org.edgesdk.tensor.fill
import org.edgesdk.tensor.heapTensor
import org.edgesdk.util.decodeJson
import java.io.Closeable
import java.io.File
import kotlin.random.Random

/** Runs the kept model on one example at a time. It stays loaded until another takes its place. */
internal class Predictor(private val models: ModelKeeper) : Closeable {
    private val engine = Engine()
    private val turn = Mutex()
    private var loaded: Loaded? = null

    suspend fun predict(example: Example): Prediction? = turn.withLock {
        if (loaded?.model != models.stored) {
            close()
            models.withFile { model, file -> loaded = Loaded(model, file) }
        }
        loaded?.predict(example)
    }

    override fun close() {
        loaded?.session?.close()
        loaded = null
    }

    private inner class Loaded(val model: KeptModel, private val file: File) {
        val session: OrtSession = try {
            engine.load(file)
        } catch (error: OrtException) {
            throw BundleException("ONNX Runtime cannot load the promoted model; update it, or tell the operator", error)
        }

        private val columns: Map<String, List<String>> by lazy {
            checking(file) { decodeJson(session.metadata.customMetadata["columns"] ?: "{}") }
        }

        private val encodings: Map<String, Encoding> by lazy {
            checking(file) { decodeJson(session.metadata.customMetadata["encoding"] ?: "{}") }
        }

        suspend fun predict(example: Example): Prediction {
            val fields = Fields.of("the example", example)
            val inputs = model.inputs.associate { it.name to valueOf(it, example, fields) }
            val slots = listOf(model.output) + model.furtherOutputs
            val targets = slots.associate { it.name to Engine.Output(Cell(), it.dtype, it.shapeFor(1)) }
            val cells = List(inputs.size) { Cell() } + targets.values.map { it.cell }
            try {
                val given = inputs.entries.zip(cells) { (name, value), cell ->
                    name to cell.apply { set(value, value.dtype) }.onnx
                }
                engine.cancellable { engine.run(session, given.toMap(), targets) }
                val outputs = targets.mapValues { (_, target) ->
                    val output = checkNotNull(target.cell.tensor)
                    if (output.shape.firstOrNull() == 1) output.reshape(output.shape.drop(1)) else output
                }
                return Prediction(outputs, model.classes)
            } catch (error: OrtException) {
                throw DataException("the promoted model fails on that example; check that its ids are in range", error)
            } finally {
                cells.forEach(Cell::close)
            }
        }

        private fun valueOf(slot: Slot, example: Example, fields: Fields): Tensor {
            val own = listOf(1) + example.arrays[slot.name]?.shape.orEmpty() // A free length is the example's own.
            val shape = slot.shapeFor(1).mapIndexed { axis, size ->
                size.takeUnless { it == ANY_SIZE } ?: own.getOrElse(axis) { 1 }
            }
            val isDrawn = slot.role == Role.RANDOM && slot.name !in example.arrays
            if (isDrawn) return heapTensor(slot.dtype, shape).fill { Random.nextFloat().toDouble() }
            return fields.feature(
                slot.name,
                Feature(shape.drop(1), slot.dtype, columns[slot.name], encoding = encodings[slot.name]),
            )
        }
    }
}
