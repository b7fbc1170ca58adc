package org.edgesdk.engine

import ai.onnxruntime.OnnxJavaType
import ai.onnxruntime.OnnxTensor
import org.edgesdk.DType
import org.edgesdk.Tensor
import org.edgesdk.tensor.copyFrom
import org.edgesdk.tensor.requireBytesFor
import org.edgesdk.util.ReusedBuffer
import java.io.Closeable

/** A place for one of a program's values. The runtime works on its memory directly, and every task reuses it. */
internal class Cell : Closeable {
    private val memory = ReusedBuffer()
    private var isWritable = false
    private var wrapper: OnnxTensor? = null

    var tensor: Tensor? = null
        private set

    /** The runtime's view of [tensor]. */
    val onnx: OnnxTensor get() = wrapper ?: wrap(checkNotNull(tensor)).also { wrapper = it }

    /** Holds a tensor in memory that the cell may write to, and returns it to be written. */
    fun reserve(dtype: DType, shape: List<Int>): Tensor =
        tensor?.takeIf { isWritable && it.dtype == dtype && it.shape == shape }
            ?: hold(Tensor(dtype, shape, memory.take(dtype.requireBytesFor(shape))), isWritable = true)

    /** Holds [value] as [dtype]. It is copied only if it is on the heap, or of another type. */
    fun set(value: Tensor, dtype: DType, mayOverwrite: Boolean = false) {
        when {
            value === tensor -> isWritable = mayOverwrite
            value.dtype == dtype && value.buffer.isDirect -> hold(value, mayOverwrite)
            else -> reserve(dtype, value.shape).copyFrom(value)
        }
    }

    /** Empties the cell, which can be used again. */
    override fun close() {
        wrapper?.close()
        wrapper = null
        tensor = null
    }

    private fun hold(value: Tensor, isWritable: Boolean): Tensor {
        close()
        this.isWritable = isWritable
        return value.also { tensor = it }
    }

    private fun wrap(value: Tensor): OnnxTensor {
        val shape = LongArray(value.shape.size) { value.shape[it].toLong() }
        val runtime = Engine.environment
        return when (value.dtype) {
            DType.F32 -> OnnxTensor.createTensor(runtime, value.floats, shape)
            DType.I64 -> OnnxTensor.createTensor(runtime, value.longs, shape)
            DType.F64 -> OnnxTensor.createTensor(runtime, value.doubles, shape)
            DType.F16 -> OnnxTensor.createTensor(runtime, value.halves, shape, OnnxJavaType.FLOAT16)
            DType.I16 -> OnnxTensor.createTensor(runtime, value.buffer.asShortBuffer(), shape)
            DType.I8 -> OnnxTensor.createTensor(runtime, value.buffer, shape, OnnxJavaType.INT8)
            DType.U8 -> OnnxTensor.createTensor(runtime, value.buffer, shape, OnnxJavaType.UINT8)
            DType.BOOL -> OnnxTensor.createTensor(runtime, value.buffer, shape, OnnxJavaType.BOOL)
        }
    }
}
