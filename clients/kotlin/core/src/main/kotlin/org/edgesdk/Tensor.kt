package org.edgesdk

import kotlinx.serialization.SerialName
import kotlinx.serialization.Serializable
import java.nio.ByteBuffer
import java.nio.ByteOrder
import java.nio.DoubleBuffer
import java.nio.FloatBuffer
import java.nio.LongBuffer
import java.nio.ShortBuffer

/**
 * The type of a tensor's elements. Models use [F32], [I64] and [BOOL], and the others are for storing and sending.
 *
 * @property bytes the size of one element.
 * @property label the name that JSON documents and messages use.
 */
@Serializable
public enum class DType(public val bytes: Int, public val label: String) {
    @SerialName("float32")
    F32(4, "float32"),

    @SerialName("int64")
    I64(8, "int64"),

    @SerialName("bool")
    BOOL(1, "bool"),

    @SerialName("float64")
    F64(8, "float64"),

    @SerialName("float16")
    F16(2, "float16"),

    @SerialName("int8")
    I8(1, "int8"),

    @SerialName("uint8")
    U8(1, "uint8"),

    @SerialName("int16")
    I16(2, "int16"),
    ;

    /** Returns the bytes that a tensor of [shape] takes, or null if a size is negative or no buffer can hold it. */
    internal fun bytesFor(shape: List<Int>): Int? = when {
        shape.any { it < 0 } -> null

        0 in shape -> 0

        else -> shape.fold(bytes) { total, size ->
            (total.toLong() * size).takeIf { it <= Int.MAX_VALUE }?.toInt() ?: return null
        }
    }
}

/**
 * An array of numbers with a [shape], row-major and little-endian.
 *
 * It shares the remaining bytes of the buffer that it is given. A direct or mapped buffer reaches the engine with no
 * copy. Each view, such as [floats], is a new one that starts at the first element, so take it once outside a loop.
 * Tensors are equal if their types, shapes and bytes are.
 *
 * @throws DataException if the buffer is not of the size that the shape needs.
 */
public class Tensor(public val dtype: DType, shape: List<Int>, buffer: ByteBuffer) {
    /** The length of each axis. A scalar has none. */
    public val shape: List<Int> = shape.toList()

    private val content = buffer.slice()

    init {
        if (dtype.bytesFor(shape) != content.capacity()) {
            throw DataException("${content.capacity()} bytes do not make a tensor of $this; correct the shape")
        }
    }

    /** The number of elements. */
    public val size: Int get() = byteSize / dtype.bytes

    /** The number of bytes. */
    public val byteSize: Int get() = content.capacity()

    /** A view of the bytes, which are also the elements of a [DType.BOOL], [DType.I8] or [DType.U8] tensor. */
    public val buffer: ByteBuffer get() = content.duplicate().order(ByteOrder.LITTLE_ENDIAN)

    /** A view of a [DType.F32] tensor. */
    public val floats: FloatBuffer get() = bufferOf(DType.F32).asFloatBuffer()

    /** A view of a [DType.I64] tensor. */
    public val longs: LongBuffer get() = bufferOf(DType.I64).asLongBuffer()

    /** A view of a [DType.F64] tensor. */
    public val doubles: DoubleBuffer get() = bufferOf(DType.F64).asDoubleBuffer()

    /** A view of the bits of a [DType.F16] tensor. */
    internal val halves: ShortBuffer get() = bufferOf(DType.F16).asShortBuffer()

    /** Returns a copy of a [DType.F32] tensor's elements. */
    public fun toFloatArray(): FloatArray = FloatArray(size).also { floats.get(it) }

    /** Returns a copy of a [DType.I64] tensor's elements. */
    public fun toLongArray(): LongArray = LongArray(size).also { longs.get(it) }

    /** Returns a tensor of another [shape] that shares these bytes. */
    public fun reshape(shape: List<Int>): Tensor = Tensor(dtype, shape, content)

    /** Returns a writable copy, in a direct buffer. */
    public fun copy(): Tensor = zeros(dtype, shape).also { it.buffer.put(buffer) }

    override fun equals(other: Any?): Boolean =
        other is Tensor && dtype == other.dtype && shape == other.shape && content == other.content

    override fun hashCode(): Int = 31 * dtype.ordinal + shape.hashCode()

    /** Returns the type and the shape. The values may be somebody's data, so they are left out. */
    override fun toString(): String = "${dtype.label} $shape"

    private fun bufferOf(wanted: DType): ByteBuffer {
        if (dtype != wanted) throw DataException("a tensor of $this cannot be read as ${wanted.label}; check its dtype")
        return buffer
    }

    /** Makes tensors in new direct buffers. Without a shape, the values make a vector. */
    public companion object {
        public fun zeros(dtype: DType, shape: List<Int>): Tensor {
            val bytes = dtype.bytesFor(shape)
                ?: throw DataException("no tensor can be ${dtype.label} $shape; give sizes from 0, within 2 GiB in all")
            return Tensor(dtype, shape, ByteBuffer.allocateDirect(bytes))
        }

        public fun of(values: FloatArray, shape: List<Int> = listOf(values.size)): Tensor =
            filled(DType.F32, values.size, shape) { floats.put(values) }

        public fun of(values: LongArray, shape: List<Int> = listOf(values.size)): Tensor =
            filled(DType.I64, values.size, shape) { longs.put(values) }

        public fun of(values: DoubleArray, shape: List<Int> = listOf(values.size)): Tensor =
            filled(DType.F64, values.size, shape) { doubles.put(values) }

        public fun of(values: BooleanArray, shape: List<Int> = listOf(values.size)): Tensor =
            filled(DType.BOOL, values.size, shape) { buffer.put(ByteArray(size) { if (values[it]) 1 else 0 }) }

        private inline fun filled(dtype: DType, size: Int, shape: List<Int>, fill: Tensor.() -> Unit): Tensor =
            zeros(dtype, listOf(size)).apply(fill).reshape(shape)
    }
}
