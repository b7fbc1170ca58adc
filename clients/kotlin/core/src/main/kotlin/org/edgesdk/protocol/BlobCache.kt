package org.edgesdk.protocol

import kotlinx.coroutines.Dispatchers
import kotlinx.coroutines.sync.Mutex
import kotlinx.coroutines.sync.withLock
import kotlinx.coroutines.withContext
import org.edgesdk.BundleException
import org.edgesdk.util.Content
import org.edgesdk.util.MalformedException
import org.edgesdk.util.children
import org.edgesdk.util.erase
import org.edgesdk.util.isDigest
import org.edgesdk.util.makePrivateFolder
import org.edgesdk.util.sha256
import org.edgesdk.util.storing
import org.edgesdk.util.writeFully
import java.io.File
import java.io.FileOutputStream
import java.nio.ByteBuffer
import java.nio.file.Files
import java.nio.file.StandardCopyOption.ATOMIC_MOVE

/** Somewhere that blobs come from. */
internal fun interface BlobSource {
    /** Gives [write] the blob's bytes from [start] to its end, and never a byte more. */
    suspend fun download(blob: Blob, start: Long, write: (ByteBuffer) -> Unit)
}

/** The host serves something else under the hash that was asked for. */
internal class WrongBlob : Exception()

/** A device's downloads, each under its SHA-256. While the host is up, losing one costs only a download. */
internal class BlobCache(private val folder: File) {
    private val mutex = Mutex()
    private val wrongDownloads = HashMap<Blob, Int>()

    /** Returns the blob's file if it is here and intact. This never waits for a download. */
    suspend fun find(blob: Blob): File? = withContext(Dispatchers.IO) {
        storing(folder) { folder.resolve(blob.sha256).takeIf { it.holds(blob) } }
    }

    /**
     * Returns the blob's file, verified. A download that was broken off, even before a restart, is resumed.
     *
     * @param what the blob's name in a message, such as `the bundle`.
     * @param limit the most bytes that such a blob may have.
     * @param onProgress hears how many of the bytes are here, on any thread.
     */
    suspend fun fetch(
        blob: Blob,
        source: BlobSource,
        what: String,
        limit: Long,
        onProgress: (Long) -> Unit = {},
    ): File {
        if (blob.size > limit) {
            throw BundleException("the host offers ${blob.size} bytes as $what, past $limit; tell its operator")
        }
        return exclusively { find(blob) ?: download(blob, source, onProgress) ?: throw damaged(blob, what) }
    }

    /** Makes the blob from an [old] one of its size. If that gives other bytes, [fetch] will download the whole. */
    suspend fun patch(blob: Blob, old: Content, patch: Patch): Unit = exclusively {
        val draft = folder.resolve("${blob.sha256}.patched")
        try {
            FileOutputStream(draft).channel.use { channel ->
                old.map(0, old.size.toInt()).apply { channel.writeFully(bytes) }.release()
                patch.applyTo(channel)
            }
            if (draft.holds(blob)) Files.move(draft.toPath(), folder.resolve(blob.sha256).toPath(), ATOMIC_MOVE)
        } catch (_: MalformedException) {
            // The draft is dropped below.
        }
        Files.deleteIfExists(draft.toPath())
    }

    /** Returns the bytes that are free on the disk, and those that each blob takes, whole or in part, by its hash. */
    suspend fun space(): Pair<Long, Map<String, Long>> = exclusively {
        val files = folder.children().groupBy { it.nameWithoutExtension }.filterKeys { it.isDigest() }
        folder.usableSpace to files.mapValues { (_, parts) -> parts.sumOf(File::length) }
    }

    /** Evicts every blob, whole or in part, but those with these [hashes]. */
    suspend fun keepOnly(hashes: Set<String>): Unit = exclusively {
        folder.erase(folder.children().filter { it.nameWithoutExtension.run { isDigest() && this !in hashes } })
    }

    private suspend fun download(blob: Blob, source: BlobSource, onProgress: (Long) -> Unit): File? {
        val part = folder.resolve("${blob.sha256}.part")
        try {
            FileOutputStream(part, true).channel.use { channel ->
                var size = channel.size()
                if (size >= blob.size) return@use
                source.download(blob, size) { block ->
                    storing(part) { channel.writeFully(block) } // The transport would blame the network.
                    size += block.remaining()
                    onProgress(size)
                }
            }
        } catch (_: WrongBlob) {
            // The part is incomplete, and is dropped below.
        }
        if (!part.holds(blob)) {
            Files.delete(part.toPath())
            return null
        }
        wrongDownloads -= blob
        return Files.move(part.toPath(), folder.resolve(blob.sha256).toPath(), ATOMIC_MOVE).toFile()
    }

    private fun damaged(blob: Blob, what: String): Exception {
        val count = (wrongDownloads.remove(blob) ?: 0) + 1
        if (count == MAX_WRONG_DOWNLOADS) {
            return BundleException("what the host serves as $what does not match its hash; tell its operator")
        }
        wrongDownloads[blob] = count
        return Unavailable("$what arrived damaged")
    }

    private suspend fun <T> exclusively(block: suspend () -> T): T = mutex.withLock {
        withContext(Dispatchers.IO) {
            folder.makePrivateFolder()
            storing(folder) { block() }
        }
    }

    private fun File.holds(blob: Blob) = isFile && length() == blob.size && sha256() == blob.sha256

    private companion object {
        const val MAX_WRONG_DOWNLOADS = 3
    }
}
