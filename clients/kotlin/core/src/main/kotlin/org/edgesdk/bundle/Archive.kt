package org.edgesdk.bundle

import org.edgesdk.util.MalformedException
import org.edgesdk.util.region
import org.edgesdk.util.sha256Of
import org.edgesdk.util.toByteArray
import java.nio.ByteBuffer
import java.util.zip.DataFormatException
import java.util.zip.Inflater

/**
 * A zip that is read where it lies. Any fault in it is a [MalformedException].
 *
 * The platform's `ZipFile` does not say where a file starts, so with that no tensor could be mapped.
 */
internal class Archive(private val zip: ByteBuffer) {
    val members: Map<String, Member> = readDirectory()

    /** One file, which unpacks to [size] bytes. */
    class Member(private val name: String, private val packed: ByteBuffer, val size: Long, val isStored: Boolean) {
        fun sha256(): String = sha256Of { forEachBlock(::update) }

        /** Returns a view of a stored file, or an inflated copy of any other. */
        fun read(): ByteBuffer {
            if (isStored) return packed.duplicate()
            demand(size < Int.MAX_VALUE) { "$name is over 2 GiB" }
            return ByteBuffer.allocate(size.toInt()).apply { forEachBlock { put(it) } }.apply { rewind() }
        }

        private fun forEachBlock(action: (ByteBuffer) -> Unit) {
            if (isStored) return action(packed.duplicate())
            val inflater = Inflater(true)
            val source = packed.duplicate()
            val input = ByteArray(BLOCK_BYTES)
            val output = ByteArray(BLOCK_BYTES)
            try {
                while (!inflater.finished()) {
                    val count = inflater.inflate(output)
                    demand(inflater.bytesWritten <= size) { "$name is longer than it says" }
                    action(ByteBuffer.wrap(output, 0, count))
                    if (count > 0 || inflater.finished()) continue
                    demand(inflater.needsInput() && source.hasRemaining()) { "$name is cut short" }
                    val length = minOf(BLOCK_BYTES, source.remaining())
                    source.get(input, 0, length)
                    inflater.setInput(input, 0, length)
                }
                demand(inflater.bytesWritten == size) { "$name is shorter than it says" }
            } catch (_: DataFormatException) {
                throw MalformedException("$name cannot be inflated")
            } finally {
                inflater.end()
            }
        }
    }

    private fun readDirectory(): Map<String, Member> {
        val last = zip.capacity() - END_BYTES
        val end = (last downTo maxOf(0, last - 0xFFFF))
            .find { zip.getInt(it) == END && zip.u16(it + 20) == last - it }
            ?: throw MalformedException("it is not a whole zip")
        val count = zip.u16(end + 10)
        demand(count <= MAX_FILES) { "it has over $MAX_FILES files" }

        val members = LinkedHashMap<String, Member>()
        var at = zip.u32(end + 16)
        repeat(count) {
            val entry = header(at, ENTRY_BYTES, ENTRY)
            val name = part(at + ENTRY_BYTES, entry.u16(28).toLong()).toByteArray().decodeToString()
            val shown = "'${name.take(80)}'"
            demand(name !in members && !name.startsWith('.') && name.none { it in "/\\:" }) {
                "it holds a repeated or unsafe name, $shown"
            }
            members[name] = memberOf(shown, entry)
            at += ENTRY_BYTES + entry.u16(28) + entry.u16(30) + entry.u16(32)
        }
        demand(members.values.sumOf { it.size } <= MAX_UNPACKED_BYTES) { "it unpacks to over 4 GiB" }
        return members
    }

    private fun memberOf(name: String, entry: ByteBuffer): Member {
        val (packedSize, size, offset) = listOf(20, 24, 42).map { entry.u32(it) }
        val isStored = entry.u16(10) == STORED && packedSize == size
        demand(isStored || entry.u16(10) == DEFLATED) { "$name is neither stored nor deflated" }
        val local = header(offset, LOCAL_BYTES, LOCAL)
        return Member(name, part(offset + LOCAL_BYTES + local.u16(26) + local.u16(28), packedSize), size, isStored)
    }

    private fun header(start: Long, length: Int, signature: Int): ByteBuffer =
        part(start, length.toLong()).also { demand(it.getInt(0) == signature) { "its list of files is damaged" } }

    private fun part(start: Long, length: Long): ByteBuffer {
        demand(start + length <= zip.capacity()) { "a file lies outside it" }
        return zip.region(start.toInt(), length.toInt())
    }

    private fun ByteBuffer.u16(index: Int) = getShort(index).toUShort().toInt()

    private fun ByteBuffer.u32(index: Int) = getInt(index).toUInt().toLong()

    private companion object {
        const val MAX_FILES = 1024
        const val MAX_UNPACKED_BYTES = 4L shl 30
        const val BLOCK_BYTES = 32 shl 10

        // The records' signatures and fixed lengths, and the methods, are those of PKWARE's APPNOTE.
        const val LOCAL = 0x04034B50
        const val LOCAL_BYTES = 30
        const val ENTRY = 0x02014B50
        const val ENTRY_BYTES = 46
        const val END = 0x06054B50
        const val END_BYTES = 22
        const val STORED = 0
        const val DEFLATED = 8
    }
}
