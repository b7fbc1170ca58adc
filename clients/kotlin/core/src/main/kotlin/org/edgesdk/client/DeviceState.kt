// The properties of these classes are the keys of state.json, so a change to one needs a new format and a migration.

package org.edgesdk.client

import kotlinx.serialization.Serializable
import org.edgesdk.PrivacyPolicy
import org.edgesdk.bundle.KeyHistory
import org.edgesdk.bundle.Slot
import org.edgesdk.privacy.Ledger
import org.edgesdk.protocol.Blob
import org.edgesdk.protocol.Credential
import org.edgesdk.protocol.EnrolmentResponse
import org.edgesdk.protocol.JoinLink
import org.edgesdk.protocol.PromotedModel
import org.edgesdk.protocol.Session

/**
 * All that a device must not forget. One [ledger] covers every job.
 *
 * @property memberships the device's part in each job or population that it has had a link to, by [key].
 * @property reusable the hashes of the detached files of the job that was loaded last. A later job may list them too.
 */
@Serializable
internal data class DeviceState(
    val ledger: Ledger,
    val policy: PrivacyPolicy? = null,
    val memberships: Map<String, Membership> = emptyMap(),
    val reusable: Set<String> = emptySet(),
) {
    /** The hashes of the stored answers and of the kept tensors. */
    val files: Set<String>
        get() = memberships.values.flatMap { it.jobs.values }
            .flatMapTo(HashSet()) { listOfNotNull(it.outbox?.body, it.kept) }

    fun withMembership(key: String, change: Membership.() -> Membership): DeviceState =
        copy(memberships = memberships + (key to memberships.getValue(key).change()))

    /** Returns the state under a new [policy], without the answers that were made before it, which it may forbid. */
    fun adopting(policy: PrivacyPolicy): DeviceState = when (policy) {
        this.policy -> this
        PrivacyPolicy.ANY_TERMS -> copy(policy = null)
        else -> copy(policy = policy).withEachJob { withdrawn() }
    }

    /** Returns the state without anything that came of examples before the example store began this [generation]. */
    fun clearedBefore(generation: String): DeviceState = withEachJob {
        if (this.generation in setOf(null, generation)) this else withdrawn().copy(kept = null, generation = null)
    }

    private fun withEachJob(change: JobRecord.() -> JobRecord) =
        copy(memberships = memberships.mapValues { it.value.withEachJob(change) })
}

/** The key of a link's [Membership]. A new address or a new token leaves it the same. */
internal val JoinLink.key: String get() = "$id.$signer"

/**
 * Who a device is to the host of one link. A job's own link has one of [jobs], and a population's has any number.
 *
 * @property device the id by which the operator knows the device, once it has enrolled.
 * @property floors the floor of every link that the device has been given. All of them hold.
 * @property session one that no forgotten job's is ahead of. Each new job starts from it, since it may be one of those.
 * @property jobs by id, in the order in which they were joined.
 */
@Serializable
internal data class Membership(
    val credential: Credential,
    val device: String? = null,
    val keys: KeyHistory = KeyHistory(),
    val floors: List<PrivacyPolicy> = emptyList(),
    val model: KeptModel? = null,
    val session: Session = Session(),
    val jobs: Map<String, JobRecord> = emptyMap(),
) {
    fun job(id: String): JobRecord = jobs[id] ?: JobRecord(session)

    fun withJob(id: String, change: JobRecord.() -> JobRecord): Membership =
        copy(jobs = jobs + (id to job(id).change()))

    fun withEachJob(change: JobRecord.() -> JobRecord): Membership = copy(jobs = jobs.mapValues { it.value.change() })

    /** Returns the membership with one more [floor], and without the answers that were made before it. */
    fun above(floor: PrivacyPolicy?): Membership =
        if (floor == null || floor in floors) this else copy(floors = floors + floor).withEachJob { withdrawn() }

    /**
     * Returns the membership with little left of the jobs that are not [underWay], however many have ended.
     *
     * An operator may revive a job. So the latest keep their local tensors, and many more keep their turns.
     */
    fun keepingOnly(underWay: Set<String>): Membership {
        val answered = (jobs - underWay).filterValues { it.lastTicket != null || it.isCounted }.keys.toList()
        val personal = answered.takeLast(ENDED_JOBS_WITH_TENSORS)
        val remembered = underWay + answered.takeLast(ENDED_JOBS_WITH_TURNS)
        val sessions = (jobs - remembered).values.map { it.session } + session
        return copy(
            session = Session(starts = sessions.maxOf { it.starts }, answers = sessions.maxOf { it.answers }),
            jobs = jobs.filterKeys { it in remembered }.mapValues { (id, job) ->
                when (id) {
                    in underWay -> job
                    in personal -> job.copy(welcome = null, outbox = null)
                    else -> job.turns().copy(lastTicket = job.lastTicket)
                }
            },
        )
    }

    private companion object {
        const val ENDED_JOBS_WITH_TENSORS = 3
        const val ENDED_JOBS_WITH_TURNS = 100
    }
}

/**
 * A device's part in one job.
 *
 * @property lastTicket the ticket of the latest answer. It outlasts the [outbox], which is erased when the job is over.
 * @property isOver whether the host last said that it has no more work for this device.
 * @property accepted how many of this device's updates the host has accepted.
 * @property isCounted whether the device has had a task under privacy, whose host counts its turns by its credential.
 * @property kept the hash of the tensors that the latest task left for the next.
 * @property generation the example store's, when those tensors and the latest answer were made.
 * @property held in a job with tables, the weights that were last fetched, from which a patch leads to the next.
 */
@Serializable
internal data class JobRecord(
    val session: Session,
    val welcome: EnrolmentResponse? = null,
    val outbox: Outbox? = null,
    val lastTicket: String? = null,
    val isOver: Boolean = false,
    val accepted: Int = 0,
    val isCounted: Boolean = false,
    val kept: String? = null,
    val generation: String? = null,
    val unmasked: Unmasked? = null,
    val held: Blob? = null,
) {
    /** Whether an answer has yet to reach the host. */
    val isPending: Boolean get() = outbox?.isPending == true

    /** Whether the device has helped to open a secure sum of this [version], or of a later one. */
    fun hasUnmasked(version: Long): Boolean = unmasked != null && version <= unmasked.version

    fun settled(): JobRecord = copy(outbox = outbox?.copy(isPending = false))

    /** Returns the record without the bytes of its answer. That ticket is from then on answered as lost. */
    fun withdrawn(): JobRecord = copy(outbox = outbox?.copy(body = null, isPending = false))

    /** Returns only what stops the device from getting fresh turns, should it come back to the job. */
    fun turns(): JobRecord = JobRecord(session, accepted = accepted, isCounted = isCounted, unmasked = unmasked)
}

/**
 * The answer to the latest ticket. It is kept until the next, in case the host gives the same task again.
 *
 * @property body the hash of the upload, unless that has been withdrawn.
 * @property sum the context of the secure sum that the update is for, if any. It then leaves only under a mask.
 */
@Serializable
internal data class Outbox(
    val ticket: String,
    val version: Long,
    val body: String?,
    val isPending: Boolean,
    val sum: String? = null,
)

/** The latest secure sum that a device has helped to open. It enters no other of that version, or of an earlier. */
@Serializable
internal data class Unmasked(val version: Long, val ticket: String, val alias: String)

/**
 * A promoted model that has been verified, with what its signed graph says of it.
 *
 * @property onnx the file that its parts make.
 */
@Serializable
internal data class KeptModel(
    val listed: PromotedModel,
    val onnx: Blob,
    val name: String,
    val classes: List<String>?,
    val inputs: List<Slot>,
    val output: Slot,
    val furtherOutputs: List<Slot> = emptyList(),
)
