package org.edgesdk.engine

import org.edgesdk.Tensor
import org.edgesdk.tensor.Safetensors
import org.edgesdk.util.Content
import org.edgesdk.util.MalformedException
import org.edgesdk.util.ReusedBuffer

/**
 * The one buffer into which every version's weights are read.
 *
 * Training may use it as one of its two copies of the weights, since their file can [restore] them afterwards.
 */
internal class VersionBuffer {
    private val memory = ReusedBuffer()
    private var source: Content? = null
    private var tensors = emptyMap<String, Tensor>()

    /** Returns the tensors in [content], in place of any earlier ones, or throws [MalformedException]. */
    fun read(content: Content, limit: Long): Map<String, Tensor> {
        if (content.size > minOf(limit, Int.MAX_VALUE.toLong())) throw MalformedException("it is too long")
        source = content
        restore()
        return Safetensors.read(memory.take(content.size.toInt())).tensors.also { tensors = it }
    }

    /** Returns the names of those of the [weights] that lie in this buffer. */
    fun heldOf(weights: Map<String, Tensor>): Set<String> = weights.filter { it.value === tensors[it.key] }.keys

    /** Reads the content again, which must still be open, over whatever the tensors now hold. */
    fun restore() = checkNotNull(source).run { read(0, memory.take(size.toInt())) }
}
