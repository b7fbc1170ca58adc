package org.edgesdk.client

import kotlinx.coroutines.Dispatchers
import kotlinx.coroutines.withContext
import org.edgesdk.DataException
import org.edgesdk.DeviceOptions
import org.edgesdk.ExampleStore
import org.edgesdk.data.Examples
import org.edgesdk.tensor.Safetensors
import org.edgesdk.util.MalformedException
import org.edgesdk.util.map
import java.io.File
import java.io.IOException
import java.nio.ByteBuffer

/** What an app brings to every job: its examples, from a [store] or else a [file], its attributes and its options. */
internal class Trainee(
    private val folder: StateFolder,
    private val store: ExampleStore?,
    private val file: File?,
    val options: DeviceOptions,
    val freeMemory: () -> Long? = ::availableMemory,
    val attributes: () -> Map<String, Any?>,
) {
    private var latest: Pair<List<Long>, Examples>? = null

    /** Returns the examples as they now stand. */
    suspend fun examples(): Examples = when {
        store != null -> Examples.Stored(store.snapshot())
        file != null -> withContext(Dispatchers.IO) { arraysIn(file) }
        else -> throw DataException("this device has no data, so it cannot train; open it with a schema or a file")
    }

    /** Erases all that came of examples that have been cleared, even while the device was not running. */
    suspend fun forgetIfCleared() {
        val generation = store?.snapshot()?.generation ?: return
        folder.update { clearedBefore(generation) }
    }

    /** Reads the file again if it has changed. It is copied, since a mapping would not survive its being rewritten. */
    private fun arraysIn(file: File): Examples {
        val stamp = listOf(file.lastModified(), file.length())
        latest?.takeIf { it.first == stamp }?.let { return it.second }
        latest = null
        if (!file.isFile) throw DataException("there is no file $file; check the path")
        val arrays = try {
            val content = file.map().let { ByteBuffer.allocateDirect(it.remaining()).put(it) }
            Safetensors.read(content.apply { flip() }).tensors
        } catch (error: IOException) {
            throw DataException("cannot read $file: ${error.message}; check its permissions and its size", error)
        } catch (error: MalformedException) {
            throw DataException("cannot read $file: ${error.message}; save it as safetensors of float32 and int64")
        }
        return Examples.Arrays("$file", arrays).also { latest = stamp to it }
    }
}
