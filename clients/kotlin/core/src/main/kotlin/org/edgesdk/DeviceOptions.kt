package org.edgesdk

import kotlin.time.Duration

/**
 * How a [Device] works.
 *
 * @property policy the least privacy that its owner accepts. It is stored, and holds until another replaces it or
 *   [PrivacyPolicy.ANY_TERMS] lifts it. A device that has none accepts a job's privacy, including none.
 * @property signInToken returns a fresh JWT from the app's back end, for a population that takes only signed-in users.
 *   It is called only to enrol, and never stored. After an `IOException` it is called again later.
 * @property maxAge how long the example store keeps an example.
 * @property maxExamples how many it keeps. The oldest go first.
 * @property components the app's own component types and filters.
 * @property threads how many threads a training step may use, up to the cores. By default the job says.
 * @property allowPlainHttp whether a link may be `http://` to another machine. Others on the network can then read it.
 * @property maxMemory the bytes that the process may take for a job. By default it is what the system says is free.
 * @property maxDisk the bytes that a job's files may take. By default it is what the disk has free.
 * @throws ConfigException if a limit is not above zero.
 */
public class DeviceOptions(
    public val policy: PrivacyPolicy? = null,
    public val signInToken: (suspend () -> String?)? = null,
    public val maxAge: Duration = Duration.INFINITE,
    public val maxExamples: Int = Int.MAX_VALUE,
    public val components: Components = Components(),
    public val threads: Int? = null,
    public val allowPlainHttp: Boolean = false,
    public val maxMemory: Long? = null,
    public val maxDisk: Long? = null,
) {
    init {
        for ((name, limit) in listOf("threads" to threads?.toLong(), "maxMemory" to maxMemory, "maxDisk" to maxDisk)) {
            if (limit != null && limit < 1) throw ConfigException("$name is $limit; give a number above zero, or null")
        }
    }
}
