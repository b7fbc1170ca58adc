package org.edgesdk.compression

import kotlinx.serialization.SerialName
import kotlinx.serialization.Serializable
import org.edgesdk.DType
import org.edgesdk.Tensor
import org.edgesdk.tensor.demandExactly
import org.edgesdk.tensor.forEachFloat
import org.edgesdk.tensor.heapTensor
import org.edgesdk.tensor.replaceFloats
import org.edgesdk.tensor.row
import org.edgesdk.tensor.rows
import org.edgesdk.util.MalformedException

/**
 * The manifest's `compression`.
 *
 * @property fraction the share of the values that [Upload.TOP_K] sends.
 */
@Serializable
internal data class Compression(
    val upload: Upload? = null,
    val fraction: Double? = null,
    val download: Download? = null,
) {
    init {
        require((fraction != null) == (upload == Upload.TOP_K)) { "`fraction` and the upload top_k need each other" }
        require(fraction == null || (fraction > 0 && fraction <= 1)) { "`fraction` should be over 0, and at most 1" }
    }

    @Serializable
    enum class Upload {
        @SerialName("float16")
        FLOAT16,

        @SerialName("int8")
        INT8,

        @SerialName("top_k")
        TOP_K,
    }

    @Serializable
    enum class Download {
        @SerialName("float16")
        FLOAT16,
    }
}

/**
 * Turns an update into the payload that travels, and a payload of weights back. Without [compression], both pass as is.
 *
 * The manifest fixes every array's name, type and size, so no payload decides how much memory it takes to read.
 *
 * @param shared the shapes of the shared weights that travel, in the manifest's order. They are encoded as one vector.
 * @param buffers the types and shapes of the other weights that the host sends. They are never encoded.
 * @param tables the shared weights that an update gives by row, outside that vector.
 */
internal class Codec(
    private val compression: Compression?,
    private val shared: Map<String, List<Int>>,
    private val buffers: Map<String, Pair<DType, List<Int>>>,
    private val tables: Set<String> = emptySet(),
) {
    private val joined = shared.keys - tables

    /** Encodes a finite [update], which is only read. This comes last, after every filter and any noise. */
    fun encode(update: Map<String, Tensor>): Map<String, Tensor> {
        val plain = tables.fold(update) { all, name -> all + byRow(name, update.getValue(name)) }
        val tensors = joined.map(update::getValue).ifEmpty { if (tables.isEmpty()) emptyList() else return plain }
        val arrays = when (compression?.upload ?: return plain) {
            Compression.Upload.FLOAT16 -> encodeFloat16(tensors)
            Compression.Upload.INT8 -> encodeInt8(tensors)
            Compression.Upload.TOP_K -> encodeTopK(tensors, checkNotNull(compression.fraction))
        }
        return arrays + (plain - joined)
    }

    /** Returns the weights in a download, or throws [MalformedException] if it is not exactly what the job sends. */
    fun decode(payload: Map<String, Tensor>): Map<String, Tensor> {
        if (compression?.download == null) {
            return payload.also { it.demandExactly(shared.mapValues { (_, shape) -> DType.F32 to shape } + buffers) }
        }
        val size = shared.values.sumOf { it.fold(1, Int::times) }
        val arrays = mapOf(VALUES to (DType.F16 to listOf(size)), SCALES to (DType.F32 to listOf(shared.size)))
        payload.demandExactly(arrays + buffers)

        val values = payload.getValue(VALUES).halves
        val scales = payload.getValue(SCALES).floats
        val weights = shared.mapValues { (name, shape) ->
            val scale = scales.get()
            if (!(scale > 0 && scale.isFinite())) throw MalformedException("the scale of $name is no positive number")
            Tensor.zeros(DType.F32, shape).apply { replaceFloats { _, _ -> values.get().halfToFloat() * scale } }
        }
        return weights + (payload - arrays.keys)
    }

    /**
     * Adds the [residual] of earlier tasks to an [update] in place, before any filter sees it. At first there is none.
     *
     * It does nothing, and returns null, unless the job sends the top k and the update is finite.
     */
    fun feedBack(update: Map<String, Tensor>, residual: Map<String, Tensor>): ErrorFeedback? =
        if (compression?.upload == Compression.Upload.TOP_K) ErrorFeedback.of(update, joined, residual) else null
}

/** Returns a [table]'s rows that are not all zeros, and their indices, or else the whole table if that is no larger. */
private fun byRow(name: String, table: Tensor): Map<String, Tensor> {
    val width = table.size / table.rows
    val changed = LinkedHashSet<Int>()
    table.forEachFloat { index, value -> if (value != 0f) changed += index / width }
    if (changed.size * (width + 2L) >= table.size) return mapOf(name to table)
    val values = heapTensor(DType.F32, listOf(changed.size) + table.shape.drop(1))
    val indices = heapTensor(DType.I64, listOf(changed.size))
    for ((place, row) in changed.withIndex()) {
        values.row(place).put(table.row(row))
        indices.row(place).putLong(row.toLong())
    }
    return mapOf(name to values, ".rows.$name" to indices)
}
