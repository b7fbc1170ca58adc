package org.edgesdk.android

import android.app.ActivityManager
import android.content.ComponentName
import android.content.Context
import android.content.pm.PackageManager
import org.edgesdk.ConfigException
import org.edgesdk.Device
import org.edgesdk.DeviceOptions
import org.edgesdk.ExampleSchema

internal const val TELEMETRY_PROVIDER = "ai.onnxruntime.TelemetryInitializer"

/**
 * Opens the app's device. Keep it for the life of the process, as [DeviceProvider.device].
 *
 * Its examples and its ledger stay out of backups, since a restored ledger would give back privacy that was spent.
 *
 * @throws ConfigException if the link is not whole, or if the app's manifest starts ONNX Runtime's telemetry.
 */
public fun Device.Companion.open(
    context: Context,
    link: String,
    schema: ExampleSchema,
    options: DeviceOptions = DeviceOptions(),
): Device {
    if (context.declaresProvider(TELEMETRY_PROVIDER)) {
        throw ConfigException(
            "ONNX Runtime would report its use to Microsoft; in the app's AndroidManifest.xml, add " +
                """<provider android:name="$TELEMETRY_PROVIDER" tools:node="remove" /> to <application>""",
        )
    }
    val device = open(link, context.noBackupFilesDir.resolve("edge-sdk"), schema, options)
    return device.apply { freeMemory = context.applicationContext::freeMemory }
}

/** Returns what is available above the threshold at which the system begins to end background work. */
private fun Context.freeMemory(): Long {
    val memory = ActivityManager.MemoryInfo().also(getSystemService(ActivityManager::class.java)::getMemoryInfo)
    return maxOf(memory.availMem - memory.threshold, 0)
}

/** This library's manifest removes the provider, but a manifest that is merged with a higher priority can keep it. */
private fun Context.declaresProvider(name: String): Boolean = try {
    packageManager.getProviderInfo(ComponentName(packageName, name), 0)
    true
} catch (_: PackageManager.NameNotFoundException) {
    false
}
