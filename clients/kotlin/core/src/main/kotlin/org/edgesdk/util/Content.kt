package org.edgesdk.util

import java.io.Closeable
import java.io.EOFException
import java.io.File
import java.nio.ByteBuffer
import java.nio.ByteOrder
import java.nio.channels.FileChannel

/** The bytes of one file, of which any part can be read or mapped without the rest. */
internal sealed interface Content {
    val size: Long

    /** Fills what remains of [target] with the bytes from [start] on. */
    fun read(start: Long, target: ByteBuffer)

    fun map(start: Long, length: Int): Mapping

    /** Bytes that are in memory, or mapped, already. */
    class InMemory(private val bytes: ByteBuffer) : Content {
        override val size = bytes.remaining().toLong()

        override fun read(start: Long, target: ByteBuffer) {
            target.put(map(start, target.remaining()).bytes)
        }

        override fun map(start: Long, length: Int) = Mapping(bytes.region(bytes.position() + start.toInt(), length))
    }

    /** An open file. It outlives the file's name, but the file must not be cut short. */
    class OnDisk(file: File) :
        Content,
        Closeable {
        private val channel = FileChannel.open(file.toPath())

        override val size = channel.size()

        override fun read(start: Long, target: ByteBuffer) {
            var at = start
            while (target.hasRemaining()) {
                at += channel.read(target, at).takeIf { it >= 0 } ?: throw EOFException("it is cut short")
            }
        }

        override fun map(start: Long, length: Int): Mapping {
            val mapped = channel.map(FileChannel.MapMode.READ_ONLY, start, length.toLong())
            return Mapping(mapped.order(ByteOrder.LITTLE_ENDIAN), UNMAP.takeIf { length > 0 })
        }

        fun sha256(): String = sha256Of {
            val block = ByteArray(64 shl 10)
            for (start in 0..<size step block.size.toLong()) {
                val count = minOf(block.size.toLong(), size - start).toInt()
                read(start, ByteBuffer.wrap(block, 0, count))
                update(block, 0, count)
            }
        }

        override fun close() = channel.close()
    }
}

/** Read-only [bytes], whose pages stay resident once they have been read. */
internal class Mapping(val bytes: ByteBuffer, private val unmap: ((ByteBuffer) -> Unit)? = null) {
    /** Gives the pages back and returns true, if the platform can. To read the bytes after that ends the process. */
    fun release(): Boolean = unmap?.invoke(bytes) != null
}

/** Java leaves unmapping to its collector. Android from 8.1 and a JDK from 9 each have a call that does it at once. */
private val UNMAP: ((ByteBuffer) -> Unit)? =
    unmapper("android.os.SharedMemory", "unmap") { null }
        ?: unmapper("sun.misc.Unsafe", "invokeCleaner") {
            getDeclaredField("theUnsafe").apply { isAccessible = true }.get(null)
        }

private fun unmapper(type: String, name: String, receiver: Class<*>.() -> Any?): ((ByteBuffer) -> Unit)? = runCatching {
    val owner = Class.forName(type)
    val method = owner.getMethod(name, ByteBuffer::class.java)
    val instance = owner.receiver()
    fun(bytes: ByteBuffer) {
        method.invoke(instance, bytes)
    }
}.getOrNull()
