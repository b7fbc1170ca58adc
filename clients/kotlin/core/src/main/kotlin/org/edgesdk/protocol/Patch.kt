package org.edgesdk.protocol

import org.edgesdk.bundle.demand
import org.edgesdk.util.MalformedException
import org.edgesdk.util.region
import java.nio.ByteBuffer
import java.nio.ByteOrder
import java.nio.channels.FileChannel

/** What turns the weights that a device holds into another version's: a count, that many spans, and their bytes. */
internal class Patch(private val content: ByteArray) {
    val size: Int get() = content.size

    /** Writes the spans over a copy of the old [file], or throws [MalformedException]. Only a hash tells if it fits. */
    fun applyTo(file: FileChannel) {
        val head = ByteBuffer.wrap(content).order(ByteOrder.LITTLE_ENDIAN)
        val count = if (size >= 8) head.getLong() else -1
        demand(count in 0..(size - 8) / 16) { "the patch is cut short" }
        var offset = 8 + 16 * count.toInt()
        repeat(count.toInt()) {
            val (start, stop) = List(2) { head.getLong() }
            demand(start in 0..stop && stop <= file.size() && stop - start <= size - offset) {
                "a span is out of place"
            }
            val span = head.duplicate().apply { clear() }.region(offset, (stop - start).toInt())
            offset += span.remaining()
            while (span.hasRemaining()) file.write(span, start + span.position())
        }
    }
}
