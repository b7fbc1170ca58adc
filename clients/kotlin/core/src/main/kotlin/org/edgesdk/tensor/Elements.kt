package org.edgesdk.tensor

import org.edgesdk.DType
import org.edgesdk.DataException
import org.edgesdk.Tensor
import org.edgesdk.compression.halfToFloat
import org.edgesdk.util.region
import java.nio.ByteBuffer

/** A tensor's elements as doubles, whatever its type. Work on a whole model goes through [forEachFloat] instead. */
internal class Elements(tensor: Tensor) {
    private val dtype = tensor.dtype
    private val bytes = tensor.buffer

    val size: Int = tensor.size

    operator fun get(index: Int): Double = when (dtype) {
        DType.F32 -> bytes.getFloat(index * 4).toDouble()
        DType.I64 -> bytes.getLong(index * 8).toDouble()
        DType.F64 -> bytes.getDouble(index * 8)
        DType.F16 -> bytes.getShort(index * 2).halfToFloat().toDouble()
        DType.I16 -> bytes.getShort(index * 2).toDouble()
        DType.I8 -> bytes[index].toDouble()
        DType.U8, DType.BOOL -> bytes[index].toUByte().toDouble()
    }

    operator fun set(index: Int, value: Double) {
        when (dtype) {
            DType.F32 -> bytes.putFloat(index * 4, value.toFloat())
            DType.I64 -> bytes.putLong(index * 8, value.toLong())
            DType.F64 -> bytes.putDouble(index * 8, value)
            DType.BOOL -> bytes.put(index, if (value == 0.0) 0 else 1)
            else -> error("only a codec writes ${dtype.label}")
        }
    }

    inline fun indexOfFirst(predicate: (Double) -> Boolean): Int? = (0..<size).firstOrNull { predicate(get(it)) }
}

internal val Tensor.elements: Elements get() = Elements(this)

/** The length of the first axis, which in a batch is the number of examples. */
internal val Tensor.rows: Int get() = shape.firstOrNull() ?: 0

/** Returns a view of the bytes of one row. */
internal fun Tensor.row(index: Int): ByteBuffer = buffer.region(index * (byteSize / rows), byteSize / rows)

internal val DType.isFloat: Boolean get() = this == DType.F32 || this == DType.F64 || this == DType.F16

internal fun DType.requireBytesFor(shape: List<Int>): Int =
    bytesFor(shape) ?: throw DataException("a tensor of $label $shape would be over 2 GiB; use smaller batches")

/** Returns zeros on the heap. That suits a batch, since a collector frees it far sooner than direct memory. */
internal fun heapTensor(dtype: DType, shape: List<Int>): Tensor =
    Tensor(dtype, shape, ByteBuffer.allocate(dtype.requireBytesFor(shape)))

/** Sets each element, in order. */
internal inline fun Tensor.fill(valueAt: (index: Int) -> Double): Tensor = apply {
    val output = elements
    for (index in 0..<output.size) output[index] = valueAt(index)
}

/** Takes the values of a tensor of the same size, in this one's type. */
internal fun Tensor.copyFrom(source: Tensor): Tensor =
    if (dtype ==
        source.dtype
    ) {
        apply { buffer.put(source.buffer) }
    } else {
        source.elements.let { from -> fill { from[it] } }
    }

/** Returns this tensor if it has the [wanted] type, or else a converted copy. */
internal fun Tensor.convertedTo(wanted: DType): Tensor =
    if (dtype == wanted) this else heapTensor(wanted, shape).copyFrom(this)

/** Whether no value of a model's tensor is NaN or infinite. */
internal fun Tensor.isFinite(): Boolean {
    if (dtype == DType.F32) forEachFloat { _, value -> if (!value.isFinite()) return false }
    return true
}
