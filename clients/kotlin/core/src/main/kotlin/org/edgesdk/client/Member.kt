package org.edgesdk.client

import kotlinx.coroutines.withTimeoutOrNull
import org.edgesdk.Activity
import org.edgesdk.Departure
import org.edgesdk.EdgeException
import org.edgesdk.PrivacyPolicy
import org.edgesdk.RefusedException
import org.edgesdk.Resource
import org.edgesdk.bundle.Bundle
import org.edgesdk.bundle.Signers
import org.edgesdk.protocol.Blob
import org.edgesdk.protocol.BlobCache
import org.edgesdk.protocol.BlobSource
import org.edgesdk.protocol.Credential
import org.edgesdk.protocol.JobClient
import org.edgesdk.protocol.JoinLink
import org.edgesdk.protocol.PopulationClient
import org.edgesdk.protocol.Transport
import org.edgesdk.protocol.Unavailable
import org.edgesdk.util.Content
import org.edgesdk.util.storing
import java.io.File
import java.util.concurrent.ConcurrentHashMap
import kotlin.time.Duration.Companion.seconds

/** A device as the host of one link knows it: its stored [Membership], its connection, and its downloads. */
internal class Member(val folder: StateFolder, private val transport: Transport, val monitor: Monitor) {
    val link: JoinLink = transport.link
    private val cache = BlobCache(folder.blobs)

    /** The hashes of the downloads that are in use and that the state does not name, by whoever uses them. */
    private val inUse = ConcurrentHashMap<Any, Set<String>>()

    val hasJoined: Boolean get() = link.key in folder.state.memberships

    /** The membership as it is on the disk. There is none before [join]. */
    val membership: Membership get() = folder.state.memberships.getValue(link.key)

    val signers: Signers get() = membership.keys.signers(link.id, link.signer)

    fun job(id: String): JobRecord = membership.job(id)

    fun jobClient(id: String) = JobClient(transport, membership.credential, id) { job(id).session }

    fun populationClient() = PopulationClient(transport, membership.credential)

    /** Stores a credential before the host hears of it, with the link's floor and any new [policy]. */
    suspend fun join(policy: PrivacyPolicy?) {
        folder.update {
            val membership = (memberships[link.key] ?: Membership(Credential.draw())).above(link.floor)
            copy(memberships = memberships + (link.key to membership)).run { policy?.let(::adopting) ?: this }
        }
        monitor.update { copy(id = membership.device) }
    }

    suspend fun update(change: Membership.() -> Membership) {
        folder.update { withMembership(link.key, change) }
        monitor.update { copy(id = membership.device) }
    }

    suspend fun updateJob(id: String, change: JobRecord.() -> JobRecord) = update { withJob(id, change) }

    suspend fun holds(blob: Blob): Boolean = cache.find(blob) != null

    /** Returns a verified download. Room is made first, so a blob that the state does not name needs a [pin]. */
    suspend fun fetch(blob: Blob, source: BlobSource, what: String, limit: Long, isShown: Boolean = true): File {
        evict()
        val counted = BlobSource { wanted, start, write ->
            source.download(wanted, start) { block ->
                monitor.update { copy(bytesDown = bytesDown + block.remaining()) }
                write(block)
            }
        }
        return cache.fetch(blob, counted, what, limit) { bytes ->
            if (isShown) monitor.show(Activity.Downloading(bytes, blob.size))
        }
    }

    /**
     * Tries to make the weights [blob] from the [held] ones, if they are still here, or else from the [bundle]'s own.
     *
     * The blob needs a [pin], and is then there for [fetch] to find.
     */
    suspend fun patch(blob: Blob, held: Blob?, bundle: Bundle, host: JobClient) {
        if (holds(blob)) return
        val file = held?.let { cache.find(it) }?.let { storing(it) { Content.OnDisk(it) } }
        file.use {
            val old = file ?: bundle.contentOf(Bundle.WEIGHTS)
            val hash = held?.takeIf { file != null }?.sha256 ?: bundle.manifest.files.getValue(Bundle.WEIGHTS)
            val patch = (if (old.size == blob.size) host.patch(blob, hash) else null) ?: return
            monitor.update { copy(bytesDown = bytesDown + patch.size) }
            cache.patch(blob, old, patch)
        }
    }

    /** Keeps these [blobs] in the cache, in place of those that the [user] has pinned before. */
    fun pin(user: Any, vararg blobs: Blob) {
        if (blobs.isEmpty()) inUse -= user else inUse[user] = blobs.mapTo(HashSet()) { it.sha256 }
    }

    /** Erases every download that is of no use to a job under way, to the next job, or to the next promoted model. */
    suspend fun evict() = cache.keepOnly(folder.state.reusable + needed())

    /**
     * Throws a `ResourceException` unless the disk can hold these [blobs] and so many [more] bytes.
     *
     * What was kept for the next job's sake is given up, if that makes the room.
     */
    suspend fun requireDisk(blobs: List<Blob>, more: Long, allowed: Long?) {
        val wanted = blobs.sumOf { it.size } + more
        val (free, sizes) = cache.space()
        val room = free + blobs.sumOf { sizes[it.sha256] ?: 0 }
        Resource.DISK.require(wanted, allowed, room + (sizes - needed()).values.sum())
        if (wanted > room) folder.update { copy(reusable = emptySet()) }
    }

    private fun needed(): Set<String> {
        val membership = folder.state.memberships[link.key]
        val jobs = membership?.jobs?.values.orEmpty().filterNot { it.isOver }
        val welcomes = jobs.mapNotNull { it.welcome }
        val blobs = welcomes.flatMap { listOfNotNull(it.bundle, it.lean?.bundle) + it.lean?.detached.orEmpty() } +
            jobs.mapNotNull { it.held } + listOfNotNull(membership?.model?.listed?.frozen)
        return blobs.mapTo(HashSet()) { it.sha256 } + inUse.values.flatten()
    }

    /**
     * Tells the host, and erases all of the membership but what stops the device from coming back as a new one.
     *
     * The host gets one try, since an owner who wants to leave should not have to wait for it.
     */
    suspend fun leave(): Departure {
        if (!hasJoined) return Departure(isHeard = true, keepsId = false)
        var refusal: String? = null
        val isHeard = try {
            val host = if (link.isOfPopulation) populationClient() else jobClient(link.id)
            withTimeoutOrNull(10.seconds) { host.leave() } != null
        } catch (error: RefusedException) {
            refusal = error.code
            refusal in NOTHING_TO_GIVE_UP
        } catch (_: Unavailable) {
            false
        } catch (_: EdgeException) {
            false
        }
        // Once another install has replaced this one, the host counts the turns by the user.
        val keepsId = refusal == "revoked" || (refusal != "replaced" && membership.jobs.values.any { it.isCounted })
        val rest = with(membership) { Membership(credential, session = session, jobs = jobs).withEachJob { turns() } }
        folder.update {
            val others = memberships - link.key
            copy(memberships = if (keepsId) others + (link.key to rest) else others, reusable = emptySet())
        }
        monitor.update { copy(id = null, whyIdle = emptyMap()) }
        inUse.clear()
        evict()
        return Departure(isHeard, keepsId)
    }

    private companion object {
        val NOTHING_TO_GIVE_UP = setOf("revoked", "replaced", "unknown_job", "unknown_population", "bad_token")
    }
}
