package org.edgesdk

import org.edgesdk.tensor.elements
import org.edgesdk.tensor.isFloat

/**
 * One example: numbers, arrays and texts, each under a name. It keeps its own copy of them.
 *
 * ```
 * val example = Example {
 *     put("window", readings, 50, 3)
 *     put("pace", 1.4f)
 *     put("activity", "walk")
 * }
 * ```
 *
 * @property arrays the numeric fields. A single number is a scalar.
 * @property texts the fields of text, such as the name of a class.
 */
@ConsistentCopyVisibility
public data class Example internal constructor(val arrays: Map<String, Tensor>, val texts: Map<String, String>) {
    /** Returns the fields' names. The values are somebody's data, so they are left out. */
    override fun toString(): String = "Example${arrays.keys + texts.keys}"

    /**
     * Collects an example's fields. A `Float` is kept as `float32`, a `Double` as `float64`, and a whole number as `int64`.
     *
     * An array is row-major, and without a shape it is a vector. What could suit no job, such as NaN, throws a
     * [DataException] that names the field.
     */
    public class Builder internal constructor() {
        private val arrays = LinkedHashMap<String, Tensor>()
        private val texts = LinkedHashMap<String, String>()

        public fun put(name: String, value: Float): Unit = put(name, Tensor.of(floatArrayOf(value), emptyList()))

        public fun put(name: String, value: Double): Unit = put(name, Tensor.of(doubleArrayOf(value), emptyList()))

        public fun put(name: String, value: Long): Unit = put(name, Tensor.of(longArrayOf(value), emptyList()))

        public fun put(name: String, value: Int): Unit = put(name, value.toLong())

        public fun put(name: String, value: Boolean): Unit = put(name, Tensor.of(booleanArrayOf(value), emptyList()))

        public fun put(name: String, values: FloatArray, vararg shape: Int): Unit =
            shaped(name, Tensor.of(values), shape)

        public fun put(name: String, values: LongArray, vararg shape: Int): Unit =
            shaped(name, Tensor.of(values), shape)

        public fun put(name: String, values: IntArray, vararg shape: Int): Unit =
            put(name, LongArray(values.size) { values[it].toLong() }, *shape)

        public fun put(name: String, values: BooleanArray, vararg shape: Int): Unit =
            shaped(name, Tensor.of(values), shape)

        public fun put(name: String, tensor: Tensor): Unit = keep(name, tensor.copy())

        public fun put(name: String, text: String) {
            checkIsNew(name)
            if (!Charsets.UTF_8.newEncoder().canEncode(text)) refuseField(name, "holds half a character; mend the text")
            texts[name] = text
        }

        internal fun build(): Example = Example(arrays.toMap(), texts.toMap())

        private fun shaped(name: String, vector: Tensor, shape: IntArray) {
            val sizes = shape.asList().ifEmpty { vector.shape }
            if (vector.dtype.bytesFor(sizes) != vector.byteSize) {
                refuseField(name, "has ${vector.size} values, which do not fill the shape $sizes; correct one of them")
            }
            keep(name, vector.reshape(sizes))
        }

        private fun keep(name: String, tensor: Tensor) {
            checkIsNew(name)
            if (tensor.dtype.isFloat && tensor.elements.indexOfFirst { !it.isFinite() } != null) {
                refuseField(name, "holds NaN or infinity; fill it in with a finite number")
            }
            arrays[name] = tensor
        }

        private fun checkIsNew(name: String) {
            if (name in arrays || name in texts) refuseField(name, "is given twice; remove one")
        }
    }
}

/** Returns the example that [fields] describes. */
public fun Example(fields: Example.Builder.() -> Unit): Example = Example.Builder().apply(fields).build()

internal fun refuseField(name: String, problem: String): Nothing =
    throw DataException("the example's field '${name.take(200)}' $problem")
