package org.edgesdk.android

import android.app.job.JobInfo
import android.app.job.JobParameters
import android.os.Build
import android.util.Log
import kotlinx.coroutines.runBlocking
import org.edgesdk.ConfigException
import org.edgesdk.Device
import org.edgesdk.Example
import org.edgesdk.ExampleSchema
import org.edgesdk.HostException
import org.edgesdk.RefusedException
import org.edgesdk.Stop
import org.edgesdk.StorageException
import org.junit.jupiter.api.io.TempDir
import org.junit.jupiter.params.ParameterizedTest
import org.junit.jupiter.params.provider.CsvSource
import org.w3c.dom.Element
import java.io.File
import java.net.InetAddress
import java.net.ServerSocket
import java.net.Socket
import java.util.concurrent.TimeUnit.MILLISECONDS
import java.util.concurrent.TimeUnit.SECONDS
import javax.xml.parsers.DocumentBuilderFactory
import kotlin.test.AfterTest
import kotlin.test.Test
import kotlin.test.assertContains
import kotlin.test.assertEquals
import kotlin.test.assertFailsWith
import kotlin.test.assertFalse
import kotlin.test.assertIs
import kotlin.test.assertNotNull
import kotlin.test.assertNull
import kotlin.test.assertSame
import kotlin.test.assertTrue
import kotlin.time.Duration
import kotlin.time.Duration.Companion.hours
import kotlin.time.Duration.Companion.milliseconds
import kotlin.time.Duration.Companion.minutes
import kotlin.time.Duration.Companion.seconds

/** The real service trains a real device, whose host is a socket that each test answers by hand. */
internal class BackgroundTrainingTest(@param:TempDir private val folder: File) {
    private val host = ServerSocket(0, 1, InetAddress.getByName("127.0.0.1")).apply { soTimeout = 30_000 }
    private val link = "http://127.0.0.1:${host.localPort}/join/p-app#${"t".repeat(16)}.${"0".repeat(64)}"
    private val app = App()
    private val service = TrainingService().apply { attachTo(app) }

    private inner class App : Phone(folder), DeviceProvider {
        val opened = lazy { Device.open(this, link, ExampleSchema { floats("pace") }) }
        var fault: Throwable? = null

        override val device get() = fault?.let { throw it } ?: opened.value

        override fun onTrainingFailed(error: Throwable) = fault?.let { throw it } ?: super.onTrainingFailed(error)
    }

    @AfterTest
    fun tidy() {
        service.onDestroy()
        if (app.opened.isInitialized()) app.opened.value.close()
        host.close()
        Log.errors.clear()
        Build.VERSION.SDK_INT = 29
    }

    @Test
    fun `the free memory is what lies above the system's threshold`() {
        assertEquals(700_000_000, app.device.freeMemory())
    }

    private fun startRun() {
        assertTrue(BackgroundTraining.schedule(app))
        assertTrue(service.onStartJob(JobParameters()))
    }

    /** Waits for the run's end, and returns how long the job that it has scheduled will wait. */
    private fun pauseAfterRun(): Duration? {
        assertEquals(false, service.endings.poll(30, SECONDS))
        return app.scheduler.job?.takeIf { it.minLatencyMillis > 0 }?.minLatencyMillis?.milliseconds
    }

    private fun nextRequest(): Socket = host.accept().apply { soTimeout = 30_000 }

    private fun Socket.awaitHangUp() = use { assertContains(getInputStream().readBytes().decodeToString(), "POST") }

    private fun Socket.refuse(code: String) {
        val body = """{"code": "$code", "fault": "device", "message": "no"}"""
        getOutputStream().write("HTTP/1.1 403 No\r\nContent-Length: ${body.length}\r\n\r\n$body".toByteArray())
    }

    @Test
    fun `the job waits for a charging, idle phone on an unmetered network, and outlasts a restart`() {
        assertTrue(BackgroundTraining.schedule(app))
        val job = assertNotNull(app.scheduler.job)
        assertTrue(job.isRequireCharging && job.isRequireDeviceIdle && job.isRequireStorageNotLow && job.isPersisted)
        @Suppress("DEPRECATION")
        assertEquals(JobInfo.NETWORK_TYPE_UNMETERED, job.networkType)
        assertEquals(job.service.className, declared("service").getAttribute("android:name"))
        assertContains(File("src/aar/proguard.txt").readText(), job.service.className)

        assertTrue(BackgroundTraining.schedule(app))
        assertSame(job, app.scheduler.job, "replacing a job would stop its run")
        BackgroundTraining.cancel(app)
        assertFalse(BackgroundTraining.isScheduled(app))
    }

    @Test
    fun `an Application that provides no device is refused at once`() {
        val error = assertFailsWith<ConfigException> { BackgroundTraining.schedule(Phone(folder)) }
        assertContains(error.message.orEmpty(), "Phone is not a DeviceProvider")
    }

    @Test
    fun `an app whose manifest has kept the telemetry is refused`() {
        assertEquals("remove", declared("provider").getAttribute("tools:node"))
        app.providers += declared("provider").getAttribute("android:name")
        assertContains(assertFailsWith<ConfigException> { app.device }.message.orEmpty(), "tools:node")
    }

    @Test
    fun `examples are kept out of backups`() = runBlocking {
        app.device.examples.add(Example { put("pace", 1.4f) })
        assertTrue(folder.resolve("edge-sdk/examples").walk().any { it.extension == "examples" })
    }

    @Test
    fun `a run that the system stops breaks off its request, and is left to the system`() {
        startRun()
        val job = app.scheduler.job
        nextRequest().apply { getInputStream().read() }.use {
            assertTrue(service.onStopJob(JobParameters()))
            it.getInputStream().readBytes()
        }
        assertNull(service.endings.poll(200, MILLISECONDS))
        assertSame(job, app.scheduler.job)
        assertEquals(emptyList(), Log.errors.toList())
    }

    @Test
    fun `a run stops when the phone grows hot`() {
        startRun()
        val request = nextRequest()
        app.power.currentThermalStatus = 2
        request.awaitHangUp()
        assertEquals(30.minutes, pauseAfterRun())
    }

    @ParameterizedTest(name = "API {0}, battery {1}, thermal status {2}")
    @CsvSource("26,399,0,true", "28,400,0,false", "28,,0,true", "29,399,1,true", "29,250,2,false", "29,400,0,false")
    fun `a run starts only on a cool phone`(api: Int, battery: Int?, status: Int, isCool: Boolean) {
        Build.VERSION.SDK_INT = api
        app.batteryTemperature = battery
        app.power.currentThermalStatus = status
        startRun()
        if (isCool) nextRequest().close() else assertEquals(30.minutes, pauseAfterRun())
    }

    @Test
    fun `a revoked device schedules no other run`() {
        startRun()
        nextRequest().use {
            it.refuse("revoked")
            assertNull(pauseAfterRun())
        }
        assertEquals("revoked", assertIs<RefusedException>(Log.errors.single()).code)
    }

    @Test
    fun `a run that ends just after the app has cancelled it schedules no other`() {
        startRun()
        nextRequest().use {
            BackgroundTraining.cancel(app)
            it.refuse("unknown_population")
            assertNull(pauseAfterRun())
        }
        assertFalse(BackgroundTraining.isScheduled(app))
    }

    @Test
    fun `a damaged state is reported, and tried again much later`() {
        folder.resolve("edge-sdk").apply { mkdir() }.resolve("state.json").writeText("{\"vers")
        startRun()
        assertEquals(6.hours, pauseAfterRun())
        assertIs<StorageException>(Log.errors.single())
    }

    @Test
    fun `a fault in the app's own code is logged, and is no crash`() {
        app.fault = UnsatisfiedLinkError()
        startRun()
        assertEquals(6.hours, pauseAfterRun())
        assertIs<UnsatisfiedLinkError>(Log.errors.single())
    }

    @Test
    fun `if the system takes no more jobs, it is asked to retry the one that it has`() {
        app.batteryTemperature = 450
        BackgroundTraining.schedule(app)
        app.scheduler.isFull = true
        startRun()
        assertEquals(true, service.endings.poll(30, SECONDS))
    }

    @Test
    fun `the pause suits the outcome`() {
        assertEquals(15.minutes, pauseAfter(Stop.NoWork(1.seconds)))
        assertEquals(1.hours, pauseAfter(Stop.NoWork(1.hours)))
        assertEquals(30.minutes, pauseAfter(Stop.HostAway(1.seconds, "no route")))
        assertEquals(30.minutes, pauseAfter(HostException("a proxy refuses", isTemporary = true)))
        assertEquals(6.hours, pauseAfter(HostException("another certificate")))
        listOf(Stop.Finished(), Stop.Retired, Stop.Left).forEach { assertNull(pauseAfter(it)) }
    }

    private fun declared(tag: String) = DocumentBuilderFactory.newInstance().newDocumentBuilder()
        .parse(File("src/aar/AndroidManifest.xml")).getElementsByTagName(tag).item(0) as Element
}
