package org.edgesdk.engine

import org.edgesdk.PrivacyException
import org.edgesdk.util.region
import org.edgesdk.util.toByteArray
import java.nio.ByteBuffer

/** Every operator that the packager writes. None keeps state. The body of a `Scan` is held to the same list. */
internal val PURE_OPERATORS: Set<String> =
    """
    Abs Add And ArgMax BitShift BitwiseAnd Cast Ceil Clip Concat Conv ConvTranspose Cos CumSum DequantizeLinear Div
    Equal Erf Exp Expand Floor Gather
    GatherElements Gemm HardSigmoid Identity Less LessOrEqual Log LogSoftmax MatMul Max MaxPool MaxUnpool Min Mul Neg
    Not Or Pad Pow Range Reciprocal ReduceMax ReduceMin ReduceSum Relu Reshape Round Scan ScatterElements ScatterND
    Shape Sigmoid Sign Sin Slice Softmax SpaceToDepth Sqrt Squeeze Sub Tanh TopK Transpose Where
    """.trim().split(Regex("\\s+")).toSet()

// These are the numbers of fields in onnx.proto.
private const val GRAPH = 7
private const val FUNCTIONS = 25
private const val NODE = 1
private const val OPERATOR = 4
private const val DOMAIN = 7
private const val ATTRIBUTE = 5
private const val BODY = 6
private const val BODIES = 11

private const val MAX_NESTING = 4

/**
 * Refuses an ONNX [model] that is not a pure function. Its own bytes are read, since a manifest is the host's word.
 *
 * A random operator keeps its generator between runs, and under an `If` one example could advance it for the next.
 */
internal fun requirePure(model: ByteBuffer) {
    val calls = model.fields(FUNCTIONS).map { "a function" } + callsIn(model.fields(GRAPH), 0)
    val impure = calls.find { it !in PURE_OPERATORS } ?: return
    throw PrivacyException(
        "the gradient program uses '${impure.take(80)}', through which one example might reach another's gradient; " +
            "ask the host's operator to package the job with this release",
    )
}

private fun callsIn(graphs: List<ByteBuffer>, depth: Int): List<String> {
    if (depth == MAX_NESTING) return graphs.map { "loops nested too deeply" }
    val nodes = graphs.flatMap { it.fields(NODE) }
    val bodies = nodes.flatMap { it.fields(ATTRIBUTE) }.flatMap { it.fields(BODY) + it.fields(BODIES) }
    return nodes.flatMap { it.texts(DOMAIN) }.filter(String::isNotEmpty).map { "the domain $it" } +
        nodes.flatMap { it.texts(OPERATOR) } +
        callsIn(bodies, depth + 1)
}

private fun ByteBuffer.texts(number: Int) = fields(number).map { it.toByteArray().decodeToString() }

/** Returns each string or message under a field's [number]. A runtime merges repeated ones, so all of them count. */
private fun ByteBuffer.fields(number: Int): List<ByteBuffer> = buildList {
    val message = duplicate()
    while (message.hasRemaining()) {
        val tag = message.varint()
        require(tag in 0..0xFFFFFFFFL) { NOT_ONNX } // A runtime might drop the high bits, and so see another field.
        val length = when (tag.toInt() and 7) {
            0 -> 0L.also { message.varint() }
            1 -> 8L
            2 -> message.varint()
            5 -> 4L
            else -> -1L
        }
        require(length in 0..message.remaining()) { NOT_ONNX }
        if (tag == number * 8L + 2) add(message.region(message.position(), length.toInt()))
        message.position(message.position() + length.toInt())
    }
}

private fun ByteBuffer.varint(): Long {
    var value = 0L
    for (shift in 0..63 step 7) {
        require(hasRemaining()) { NOT_ONNX }
        val byte = get().toLong()
        value = value or (byte and 0x7F shl shift)
        if (byte >= 0) return value
    }
    throw IllegalArgumentException(NOT_ONNX)
}

private const val NOT_ONNX = "the gradient program is not an ONNX model"
