package org.edgesdk.android

import android.app.ActivityManager
import android.app.ApplicationPackageManager
import android.app.job.JobInfo
import android.app.job.JobScheduler
import android.app.job.JobWorkItem
import android.content.BroadcastReceiver
import android.content.ComponentName
import android.content.Context
import android.content.ContextWrapper
import android.content.Intent
import android.content.IntentFilter
import android.content.pm.PackageManager
import android.content.pm.ProviderInfo
import android.os.BatteryManager
import android.os.PowerManager
import java.io.File

/** An app's context, with the few services of the system that the library calls. */
internal open class Phone(private val folder: File) : ContextWrapper(null) {
    val scheduler = Scheduler()
    val power = PowerManager()
    val providers = mutableSetOf<String>()

    @Volatile
    var batteryTemperature: Int? = 250

    override fun getApplicationContext(): Context = this

    override fun getPackageName() = "org.example.app"

    override fun getNoBackupFilesDir() = folder

    override fun getSystemServiceName(type: Class<*>): String = type.simpleName

    override fun getSystemService(name: String) =
        mapOf("JobScheduler" to scheduler, "PowerManager" to power, "ActivityManager" to ActivityManager())[name]

    override fun registerReceiver(receiver: BroadcastReceiver?, filter: IntentFilter): Intent? =
        batteryTemperature?.takeIf { filter.hasAction(Intent.ACTION_BATTERY_CHANGED) }
            ?.let { Intent().putExtra(BatteryManager.EXTRA_TEMPERATURE, it) }

    override fun getPackageManager(): PackageManager = object : ApplicationPackageManager(null, null) {
        override fun getProviderInfo(name: ComponentName, flags: Int) =
            if (name.className in providers) ProviderInfo() else throw NameNotFoundException()
    }
}

/** It keeps one job, which stays pending while it runs, as the system's does. */
internal class Scheduler : JobScheduler() {
    @Volatile
    var job: JobInfo? = null
    var isFull = false

    override fun schedule(job: JobInfo): Int {
        check(!isFull) { "Apps may not schedule more than 100 distinct jobs" }
        this.job = job
        return RESULT_SUCCESS
    }

    override fun cancel(id: Int) {
        job = job?.takeIf { it.id != id }
    }

    override fun getPendingJob(id: Int) = job?.takeIf { it.id == id }

    override fun getAllPendingJobs() = unused()

    override fun cancelAll() = unused()

    override fun enqueue(job: JobInfo, work: JobWorkItem) = unused()

    override fun scheduleAsPackage(job: JobInfo, name: String, user: Int, tag: String) = unused()

    override fun getStartedJobs() = unused()

    override fun getAllJobSnapshots() = unused()

    private fun unused(): Nothing = throw UnsupportedOperationException()
}
