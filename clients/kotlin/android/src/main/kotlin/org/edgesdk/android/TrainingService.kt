package org.edgesdk.android

import android.app.job.JobParameters
import android.app.job.JobService
import kotlinx.coroutines.CoroutineExceptionHandler
import kotlinx.coroutines.CoroutineScope
import kotlinx.coroutines.Dispatchers
import kotlinx.coroutines.SupervisorJob
import kotlinx.coroutines.cancel
import kotlinx.coroutines.cancelChildren
import kotlinx.coroutines.currentCoroutineContext
import kotlinx.coroutines.ensureActive
import kotlinx.coroutines.launch
import org.edgesdk.HostException
import org.edgesdk.RefusedException
import org.edgesdk.ResourceException
import org.edgesdk.Stop
import kotlin.time.Duration
import kotlin.time.Duration.Companion.hours
import kotlin.time.Duration.Companion.minutes

/** The service in which the system runs [BackgroundTraining]'s job. No failure of a run reaches the app as a crash. */
internal class TrainingService : JobService() {
    private val scope =
        CoroutineScope(SupervisorJob() + Dispatchers.IO + CoroutineExceptionHandler { _, error -> logFailure(error) })

    override fun onStartJob(parameters: JobParameters): Boolean {
        scope.launch {
            val pause = train()
            ensureActive()
            val wantsRetry = pause != null && !BackgroundTraining.runAgain(this@TrainingService, pause)
            jobFinished(parameters, wantsRetry) // The system ignores this for a job that was replaced or cancelled.
        }
        return true
    }

    /** The phone is in use again, or the run has had its time, so the system should start it again when it can. */
    override fun onStopJob(parameters: JobParameters): Boolean {
        scope.coroutineContext.cancelChildren()
        return true
    }

    override fun onDestroy() {
        scope.cancel()
        super.onDestroy()
    }

    /** Trains, and returns how long to pause before the next run, or null if there should be none. */
    private suspend fun train(): Duration? = try {
        pauseAfter(deviceProvider().device.trainWhileCool(this))
    } catch (error: Throwable) {
        currentCoroutineContext().ensureActive()
        runCatching { deviceProvider().onTrainingFailed(error) }.onFailure(::logFailure)
        pauseAfter(error)
    }
}

/** The refusals that hold for as long as the app is installed. */
private val BARRED = setOf("revoked", "replaced", "copied")

/** Returns the pause that follows a [stop], which is null for a hot phone. */
internal fun pauseAfter(stop: Stop?): Duration? = when (stop) {
    is Stop.NoWork -> maxOf(stop.retryAfter, 15.minutes)
    is Stop.HostAway -> maxOf(stop.retryAfter, 30.minutes)
    is Stop.Final -> null
    null -> 30.minutes
}

/** Returns the pause that follows an [error]. Most errors last until the operator or the app's maker has acted. */
internal fun pauseAfter(error: Throwable): Duration? = when {
    error is RefusedException && error.code in BARRED -> null
    error is HostException && error.isTemporary -> 30.minutes
    error is ResourceException -> 1.hours
    else -> 6.hours
}
