package org.edgesdk.tensor

import kotlinx.serialization.Serializable
import kotlinx.serialization.json.JsonObject
import kotlinx.serialization.json.buildJsonObject
import kotlinx.serialization.json.encodeToJsonElement
import org.edgesdk.DType
import org.edgesdk.Tensor
import org.edgesdk.util.Content
import org.edgesdk.util.MalformedException
import org.edgesdk.util.StrictJson
import org.edgesdk.util.decodeJson
import org.edgesdk.util.parseJson
import org.edgesdk.util.writeFully
import java.io.ByteArrayOutputStream
import java.nio.ByteBuffer
import java.nio.ByteOrder
import java.nio.channels.Channels
import java.nio.channels.WritableByteChannel

/** A safetensors file, which is the only form that tensors take on disk and on the wire. */
internal data class Safetensors(val tensors: Map<String, Tensor>, val metadata: Map<String, String> = emptyMap()) {
    /** Writes the file straight from the tensors' buffers. The widest types go first, so that each is aligned. */
    fun writeTo(channel: WritableByteChannel) {
        val ordered = tensors.entries.sortedByDescending { it.value.dtype.bytes }
        var end = 0L
        val header = buildJsonObject {
            if (metadata.isNotEmpty()) put(METADATA, StrictJson.encodeToJsonElement(metadata))
            for ((name, tensor) in ordered) {
                val entry = Entry(tensor.dtype.name, tensor.shape, listOf(end, end + tensor.byteSize))
                put(name, StrictJson.encodeToJsonElement(entry))
                end += tensor.byteSize
            }
        }.toString().encodeToByteArray()
        val padded = header + " ".repeat((-header.size).mod(Long.SIZE_BYTES)).encodeToByteArray()
        val length = ByteBuffer.allocate(Long.SIZE_BYTES).order(ByteOrder.LITTLE_ENDIAN)
        channel.writeFully(length.putLong(0, padded.size.toLong()))
        channel.writeFully(ByteBuffer.wrap(padded))
        ordered.forEach { channel.writeFully(it.value.buffer) }
    }

    /** Returns the file on the heap. Anything of a model's size should go through [writeTo]. */
    fun toByteArray(): ByteArray = ByteArrayOutputStream().also { writeTo(Channels.newChannel(it)) }.toByteArray()

    /** Where in its file a tensor lies. */
    class Place(val dtype: DType, val shape: List<Int>, val start: Long, val length: Int)

    @Serializable
    private class Entry(val dtype: String, val shape: List<Int>, val dataOffsets: List<Long>) {
        fun placeIn(body: LongRange): Place {
            val type = DType.entries.find { it.name == dtype } ?: throw MalformedException("its dtype is unknown")
            val (start, end) = dataOffsets.takeIf { it.size == 2 } ?: throw MalformedException("it needs two offsets")
            if (start !in 0..end ||
                end > body.last + 1 - body.first
            ) {
                throw MalformedException("it lies outside the file")
            }
            if (type.bytesFor(shape)?.toLong() != end - start) throw MalformedException("its shape is not its size")
            return Place(type, shape, body.first + start, (end - start).toInt())
        }
    }

    companion object {
        const val METADATA = "__metadata__"
        private const val MAX_HEADER_BYTES = 16L shl 20

        /** Reads what remains of [content], or throws [MalformedException]. The tensors are views of it. */
        fun read(content: ByteBuffer): Safetensors {
            val file = Content.InMemory(content)
            val (places, metadata) = headerOf(file)
            val tensors = places.mapValues { (_, it) ->
                Tensor(it.dtype, it.shape, file.map(it.start, it.length).bytes)
            }
            return Safetensors(tensors, metadata)
        }

        /** Returns where each tensor lies, and the metadata, or throws [MalformedException]. It reads no tensor. */
        fun headerOf(file: Content): Pair<Map<String, Place>, Map<String, String>> {
            fun bytes(start: Int, count: Int) = ByteArray(count).also { file.read(start.toLong(), ByteBuffer.wrap(it)) }

            val room = file.size - Long.SIZE_BYTES
            val length = if (room < 0) -1 else ByteBuffer.wrap(bytes(0, Long.SIZE_BYTES).reversedArray()).long
            if (length !in 0..minOf(room, MAX_HEADER_BYTES)) {
                throw MalformedException("it has no whole safetensors header of at most 16 MiB")
            }
            val header = parseJson(bytes(Long.SIZE_BYTES, length.toInt()).decodeToString()) as? JsonObject
                ?: throw MalformedException("its header is not an object")
            val places = (header - METADATA).mapValues { (name, entry) ->
                try {
                    decodeJson<Entry>(entry).placeIn(Long.SIZE_BYTES + length..<file.size)
                } catch (error: MalformedException) {
                    throw MalformedException("the tensor '${name.take(80)}': ${error.message}")
                }
            }
            return places to header[METADATA]?.let { decodeJson<Map<String, String>?>(it) }.orEmpty()
        }
    }
}
