// Whether a device has the memory and the disk for a job, which it finds out before any large download.

package org.edgesdk.client

import org.edgesdk.Resource
import org.edgesdk.ResourceException
import java.io.File
import java.io.IOException
import java.util.Locale

/** Throws unless the [needed] bytes are within what the app has [allowed], or else what the system has [found]. */
internal fun Resource.require(needed: Long, allowed: Long?, found: Long?) {
    val available = allowed ?: found ?: return
    if (needed <= available) return
    val what = name.lowercase()
    val (has, fix) = if (allowed == null) "has" to "free some" else "is allowed" to "raise the app's limit"
    val (wanted, held) = listOf(needed + MB - 1, available).map { "%,d MB".format(Locale.ROOT, it / MB) }
    val problem = "the job needs $wanted of $what, and this device $has $held"
    throw ResourceException("$problem; $fix, or ask the host's operator for a smaller job", this, needed, available)
}

/** Returns the most resident bytes that this process could have: its own and the [free], within its cgroups' limits. */
internal fun usableMemory(free: Long?, root: File = File("/")): Long? {
    val own = root.resolve("proc/self/status").kilobytesOf("RssAnon") ?: 0
    val limits = GROUP.findAll(root.resolve("proc/self/cgroup").textOrEmpty()).flatMap {
        val (controller, group) = it.destructured
        val name = if (controller.isEmpty()) "memory.max" else "memory.limit_in_bytes" // Version 2 names no controller.
        val levels = group.split('/').runningFold(root.resolve("sys/fs/cgroup/$controller"), File::resolve)
        levels.mapNotNull { level -> level.resolve(name).textOrEmpty().trim().toLongOrNull() }
    }
    return (limits + listOfNotNull(free?.plus(own))).minOrNull()
}

/** Returns the bytes that Linux could give out without swapping, or null on another system. */
internal fun availableMemory(): Long? = File("/proc/meminfo").kilobytesOf("MemAvailable")

private const val MB = 1_000_000
private val GROUP = Regex("""^\d+:(|memory):/(.*)$""", RegexOption.MULTILINE)

/** Returns the bytes of a field that Linux gives in kilobytes. */
private fun File.kilobytesOf(field: String): Long? =
    Regex("""^$field:\s*(\d+) kB""", RegexOption.MULTILINE).find(textOrEmpty())?.run { groupValues[1].toLong() shl 10 }

private fun File.textOrEmpty(): String = try {
    readText()
} catch (_: IOException) {
    ""
}
