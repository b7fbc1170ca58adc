package org.edgesdk.client

import kotlinx.coroutines.Dispatchers
import kotlinx.coroutines.withContext
import kotlinx.serialization.Serializable
import kotlinx.serialization.json.JsonElement
import kotlinx.serialization.json.JsonObject
import kotlinx.serialization.json.encodeToJsonElement
import org.edgesdk.StorageException
import org.edgesdk.privacy.Ledger
import org.edgesdk.tensor.Safetensors
import org.edgesdk.util.FolderLock
import org.edgesdk.util.MalformedException
import org.edgesdk.util.StrictJson
import org.edgesdk.util.children
import org.edgesdk.util.decodeJson
import org.edgesdk.util.erase
import org.edgesdk.util.map
import org.edgesdk.util.parseJson
import org.edgesdk.util.replaceAtomically
import org.edgesdk.util.sha256
import org.edgesdk.util.sha256Of
import org.edgesdk.util.storing
import java.io.Closeable
import java.io.File
import java.nio.ByteBuffer
import java.nio.channels.WritableByteChannel
import java.security.MessageDigest

/**
 * The folder that keeps a [DeviceState]. It is locked until it is closed.
 *
 * ```
 * state.json   the state, with its format's version and a checksum
 * tensors/     the stored answers and the kept tensors, each named by its SHA-256
 * blobs/       the cache of downloads
 * models/      the promoted models
 * ```
 *
 * Tensors are on the disk before `state.json` names them, so replacing that one file commits everything. A damaged
 * `state.json` stops the device, because starting afresh would forget the privacy that it has spent.
 */
internal class StateFolder(private val root: File) : Closeable {
    val blobs: File = root.resolve("blobs")
    val models: File = root.resolve("models")
    private val tensors = root.resolve("tensors")
    private val file = root.resolve(STATE)
    private val lock = FolderLock.acquire(root, "Device")
    private var isClosed = false

    /** The state as it is on the disk. */
    @Volatile
    var state: DeviceState = try {
        load().also(::tidy)
    } catch (error: StorageException) {
        lock.close()
        throw error
    }
        private set

    /** Stores a change, all or nothing. The change may call `put` to store tensors, which gives it their hash. */
    suspend fun update(change: DeviceState.(put: (Safetensors) -> String) -> DeviceState): Unit =
        withContext(Dispatchers.IO) { commit(change) }

    /** Returns the stored file with this hash, or null if it is missing or damaged. */
    suspend fun find(sha256: String): File? = withContext(Dispatchers.IO) {
        tensors.resolve(sha256).takeIf { it.isFile && storing(it) { it.sha256() } == sha256 }
    }

    /** Returns that file, mapped. */
    suspend fun read(sha256: String): ByteBuffer? = find(sha256)?.let { storing(it) { it.map() } }

    @Synchronized
    override fun close() {
        isClosed = true
        lock.close()
    }

    @Synchronized
    private fun commit(change: DeviceState.(put: (Safetensors) -> String) -> DeviceState) {
        if (isClosed) throw closed(root)
        val before = state
        val after = before.change(::put)
        if (after == before) return
        val content = StrictJson.encodeToJsonElement(after)
        val bytes = StrictJson.encodeToString(Document(FORMAT_VERSION, checksumOf(content), content)).toByteArray()
        if (bytes.size > MAX_BYTES) throw StorageException("$file would pass its limit of 16 MiB; leave some jobs")
        file.replaceAtomically(bytes)
        state = after
        if (after.files != before.files) tidy(after)
    }

    private fun put(content: Safetensors): String =
        sha256Of { content.writeTo(asChannel()) }.also { tensors.resolve(it).replaceAtomically(content::writeTo) }

    private fun load(): DeviceState {
        if (!file.exists()) {
            // None of these is made before a credential has been stored.
            if (listOf(tensors, blobs, models).any(File::exists)) throw damaged("is missing")
            return DeviceState(Ledger())
        }
        if (file.length() > MAX_BYTES) throw damaged("is over 16 MiB")
        try {
            val json = parseJson(storing(file) { file.readText() })
            val version = (json as? JsonObject)?.get("format_version")?.let { decodeJson<Int>(it) } ?: 0
            if (version > FORMAT_VERSION) {
                throw StorageException(
                    "$file has format $version, and this release reads $FORMAT_VERSION, so this device will not " +
                        "train; upgrade it, or name another folder if this one is a Python device's",
                )
            }
            val document = decodeJson<Document>(json)
            if (version < 1 || document.sha256 != checksumOf(document.state)) throw damaged("fails its checksum")
            return decodeJson(document.state)
        } catch (_: MalformedException) {
            throw damaged("is damaged") // The parser's words may quote the credential.
        }
    }

    /** Erases the tensors that [state] does not name, and any draft that a kill has left among them. */
    private fun tidy(state: DeviceState) = storing(tensors) {
        val named = state.files
        if (tensors.isDirectory) tensors.erase(tensors.children().filter { it.name !in named })
    }

    private fun checksumOf(content: JsonElement) = content.toString().toByteArray().sha256()

    private fun damaged(problem: String) = StorageException(
        "$file $problem, and with it the record of the privacy spent, so this device will not train; " +
            "restore the file, or use a new state folder, which starts the budget afresh",
    )

    @Serializable
    private class Document(val formatVersion: Int, val sha256: String, val state: JsonElement)

    companion object {
        const val STATE = "state.json"
        private const val FORMAT_VERSION = 1
        private const val MAX_BYTES = 16 shl 20

        fun closed(root: File) = StorageException("the device in $root is closed; open a new one")
    }
}

/** Returns a channel that only hashes what is written to it. */
internal fun MessageDigest.asChannel(): WritableByteChannel = object : WritableByteChannel {
    override fun write(bytes: ByteBuffer) = bytes.remaining().also { update(bytes) }

    override fun isOpen() = true

    override fun close() = Unit
}
