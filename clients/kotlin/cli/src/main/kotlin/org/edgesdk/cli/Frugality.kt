// A JVM and glibc both size themselves for a server. A jar cannot carry flags, so these calls take their place.

package org.edgesdk.cli

import com.sun.jna.Function
import com.sun.jna.Platform
import com.sun.management.HotSpotDiagnosticMXBean
import java.lang.management.ManagementFactory
import javax.management.NotificationEmitter

// These are the numbers of mallopt's parameters in malloc.h.
private const val TRIM_THRESHOLD = -1
private const val MMAP_THRESHOLD = -3

private const val LEAST_HEAP_BYTES = 32L shl 20

/** Gives each large block a mapping of its own. A stage's tensors would otherwise fragment to twice their size. */
internal fun tuneMalloc() {
    if (!Platform.isLinux()) return
    try {
        val mallopt = Function.getFunction(Platform.C_LIBRARY_NAME, "mallopt")
        mallopt.invokeInt(arrayOf<Any>(MMAP_THRESHOLD, 512 shl 10))
        mallopt.invokeInt(arrayOf<Any>(TRIM_THRESHOLD, 4 shl 20))
    } catch (_: UnsatisfiedLinkError) {
        // Only glibc has it, and only glibc needs it.
    }
}

/** Shrinks the heap, and does so again whenever the collector grows it. Garbage would otherwise fill it. */
internal fun keepHeapSmall() {
    val runtime = Runtime.getRuntime()
    var limit = 0L

    fun shrink() {
        System.gc()
        limit = maxOf(LEAST_HEAP_BYTES, runtime.totalMemory() * 3 / 2)
    }

    // Only HotSpot has these. They say how much room a collection leaves, in percent of the heap.
    runCatching {
        val options = ManagementFactory.getPlatformMXBean(HotSpotDiagnosticMXBean::class.java)
        options.setVMOption("MinHeapFreeRatio", "20")
        options.setVMOption("MaxHeapFreeRatio", "50")
    }
    shrink()
    for (collector in ManagementFactory.getGarbageCollectorMXBeans().filterIsInstance<NotificationEmitter>()) {
        collector.addNotificationListener({ _, _ -> if (runtime.totalMemory() > limit) shrink() }, null, null)
    }
}
