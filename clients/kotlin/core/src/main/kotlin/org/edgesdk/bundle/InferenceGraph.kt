package org.edgesdk.bundle

import kotlinx.serialization.SerialName
import kotlinx.serialization.Serializable
import org.edgesdk.BundleException
import org.edgesdk.DType
import org.edgesdk.Tensor
import org.edgesdk.tensor.Safetensors
import org.edgesdk.tensor.demandExactly
import org.edgesdk.tensor.elements
import org.edgesdk.tensor.isFinite
import org.edgesdk.util.MalformedException
import org.edgesdk.util.decodeJson
import org.edgesdk.util.map
import org.edgesdk.util.region
import org.edgesdk.util.replaceAtomically
import org.edgesdk.util.sha256
import org.edgesdk.util.toByteArray
import org.edgesdk.util.writeFully
import java.io.File
import java.nio.ByteBuffer

/**
 * A job's verified ONNX model for prediction, with holes where the weights go.
 *
 * Every length in the model is part of the signed template, so whoever supplies weights chooses values and no more.
 *
 * @property signedDigest the hash of the signed text, by which a succession of keys vouches for the graph.
 */
internal class InferenceGraph private constructor(
    private val file: File,
    val header: Header,
    val signedDigest: String,
    private val template: ByteBuffer,
) {
    /**
     * @property bundle the hash of the job's manifest.
     * @property frozen the hash of the job's frozen tensors.
     * @property weights each tensor of a version, whether or not it has a hole.
     * @property size the number of bytes in the finished model.
     */
    @Serializable
    data class Header(
        val formatVersion: Int,
        val name: String,
        val bundle: String,
        val frozen: String,
        val inputs: List<Slot>,
        val output: Slot,
        val furtherOutputs: List<Slot> = emptyList(),
        val classes: List<String>?,
        val encodings: Map<String, Encoding> = emptyMap(),
        val weights: List<Slot>,
        val holes: List<Hole>,
        val size: Int,
        val signer: String,
        val template: String,
    )

    /** The place in the template before which one tensor's bytes go. */
    @Serializable
    data class Hole(val offset: Int, val file: Source, val name: String)

    @Serializable
    enum class Source {
        @SerialName("weights")
        WEIGHTS,

        @SerialName("frozen")
        FROZEN,
    }

    /**
     * Replaces [target] with the model of a version's [weights] and the job's [frozen] tensors, file to file.
     *
     * Unless both belong to the graph, it throws a [BundleException] and writes nothing.
     */
    fun write(target: File, weights: File, frozen: File) {
        val sources = mapOf(Source.WEIGHTS to readWeights(weights), Source.FROZEN to readFrozen(frozen))
        val parts = checking(file) {
            val fillings = header.holes.map { (_, source, name) ->
                sources.getValue(source)[name]?.buffer ?: throw MalformedException("no tensor is '${name.take(80)}'")
            }
            val pieces = cuts.zipWithNext { start, end -> template.region(start, end - start) }
            val size = (pieces + fillings).sumOf { it.remaining().toLong() }
            demand(size == header.size.toLong()) { "its tensors do not fill its holes" }
            pieces.zip(fillings, ::listOf).flatten() + listOf(pieces.last())
        }
        target.replaceAtomically { channel -> parts.forEach(channel::writeFully) }
    }

    private val cuts get() = listOf(0) + header.holes.map { it.offset } + template.capacity()

    private fun readWeights(weights: File): Map<String, Tensor> = checking(weights) {
        val tensors = Safetensors.read(weights.map()).tensors
        tensors.demandExactly(header.weights.associate { it.name to (it.dtype to it.shapeFor(0)) })
        tensors.onEach { (name, tensor) ->
            demand(tensor.isFinite()) { "'$name' holds NaN or infinity" }
            demand(tensor.dtype != DType.BOOL || tensor.elements.indexOfFirst { it > 1 } == null) {
                "'$name' holds a boolean that is neither 0 nor 1"
            }
        }
    }

    private fun readFrozen(frozen: File): Map<String, Tensor> = checking(frozen) {
        demand(frozen.sha256() == header.frozen) { "it does not match the signed hash of the frozen tensors" }
        Safetensors.read(frozen.map()).tensors
    }

    companion object {
        private const val FORMAT_VERSION = 1
        private const val TITLE = "edge-sdk inference graph\n"
        private const val MAX_HEADER_BYTES = 16 shl 20
        private const val SIGNATURE_BYTES = 64

        /** Opens a graph that one of the [signers] signed, or throws a [BundleException]. */
        fun open(file: File, signers: Signers): InferenceGraph = checking(file) {
            val whole = file.map()
            val room = minOf(whole.capacity() - SIGNATURE_BYTES, MAX_HEADER_BYTES)
            val length = (TITLE.length..<room).find { whole[it] == '\n'.code.toByte() }?.plus(1)
                ?: throw MalformedException("it does not begin with a signed header of at most 16 MiB")
            val text = whole.region(0, length).toByteArray()
            demand(text.decodeToString(0, TITLE.length) == TITLE) { "it is not an inference graph" }
            val signature = whole.region(length, SIGNATURE_BYTES).toByteArray()
            val fields = signers.verified(text.decodeToString(TITLE.length), text, signature, FORMAT_VERSION)
            val template = whole.region(length + SIGNATURE_BYTES, whole.capacity() - length - SIGNATURE_BYTES)
            InferenceGraph(file, decodeJson(fields), text.sha256(), template).apply {
                demand(template.sha256() == header.template) { "its template does not match its hash" }
                demand(cuts == cuts.sorted()) { "its holes are not in order within its template" }
            }
        }
    }
}
