package org.edgesdk.bundle

import org.edgesdk.BundleException
import org.edgesdk.Tensor
import org.edgesdk.tensor.Safetensors
import org.edgesdk.tensor.demandExactly
import org.edgesdk.tensor.demandLayouts
import org.edgesdk.util.Content
import org.edgesdk.util.MalformedException
import org.edgesdk.util.decodeJson
import org.edgesdk.util.map
import org.edgesdk.util.sha256
import org.edgesdk.util.toByteArray
import java.io.Closeable
import java.io.File
import java.nio.ByteBuffer

/**
 * A verified bundle. Its detached files, which hold the weights, take no memory until a part of one is asked for.
 *
 * Every fault in it is a [BundleException].
 *
 * @property signedDigest the hash of the manifest, by which a succession of keys vouches for the bundle.
 */
internal class Bundle private constructor(
    val file: File,
    val manifest: Manifest,
    val signedDigest: String,
    private val members: Map<String, Archive.Member>,
) : Closeable {
    private val attached = HashMap<String, Content.OnDisk>()

    /** The signed hash of each file that a lean bundle has yet to [attach], by name. */
    val lacking: Map<String, String> get() = manifest.files - members.keys - attached.keys

    /** What the tensors that each device keeps for itself start from. */
    val local: Map<String, Tensor> by lazy {
        if (manifest.weights.none(Weight::local)) return@lazy emptyMap()
        checking(file) {
            within(LOCAL) { Safetensors.read(read(LOCAL)).tensors.apply { demandExactly(layoutsOf(Weight::local)) } }
        }
    }

    /** Returns version 0 of each tensor that the host holds, which [read] takes from their file. */
    fun startingWeights(read: (Content) -> Map<String, Tensor>): Map<String, Tensor> = checking(file) {
        within(WEIGHTS) { read(contentOf(WEIGHTS)).apply { demandExactly(layoutsOf(Weight::isDownloaded)) } }
    }

    /** Returns where each frozen tensor lies in its file. A narrow one is there in parts, each named `NAME:PART`. */
    fun frozenPlaces(): Map<String, Safetensors.Place> = checking(file) {
        within(FROZEN) {
            val (places, _) = Safetensors.headerOf(contentOf(FROZEN))
            val narrow = manifest.weights.filter { it.storedAs != null }.mapTo(HashSet()) { it.name }
            val whole = places.filterKeys { it.substringBeforeLast(':') !in narrow }
            val expected = layoutsOf { it.kind == Weight.Kind.FROZEN && it.storedAs == null }
            places.also { demandLayouts(whole.mapValues { (_, place) -> place.dtype to place.shape }, expected) }
        }
    }

    /** Verifies [detached] as the file of that [name], and keeps it open. */
    fun attach(name: String, detached: File): Unit = checking(detached) {
        val content = Content.OnDisk(detached)
        try {
            demand(content.sha256() == manifest.files[name]) { "it is not the bundle's $name" }
            attached[name] = content
        } finally {
            if (attached[name] !== content) content.close()
        }
    }

    fun contentOf(name: String): Content = attached[name] ?: Content.InMemory(read(name))

    /** Returns a file that is not detached. */
    fun read(name: String): ByteBuffer = checking(file) {
        members[name]?.read() ?: throw MalformedException("it has no ${name.take(80)}")
    }

    /** Closes the attached files, which the bundle then lacks again. */
    override fun close() {
        attached.values.forEach(Closeable::close)
        attached.clear()
    }

    private fun layoutsOf(belongs: (Weight) -> Boolean) =
        manifest.weights.filter(belongs).associate { it.name to (it.dtype to it.shape) }

    companion object {
        const val FORMAT_VERSION = 2
        const val WEIGHTS = "weights.safetensors"
        const val FROZEN = "frozen.safetensors"
        private const val LOCAL = "local.safetensors"
        private const val MANIFEST = "manifest.json"
        private const val SIGNATURE = "manifest.sig"
        private const val MAX_MANIFEST_BYTES = 16 shl 20

        /** Opens a bundle, whole or lean. A key inside one proves nothing, so it must be among the [signers]. */
        fun open(file: File, signers: Signers): Bundle = checking(file) {
            val members = Archive(file.map()).members
            val (text, signature) = listOf(MANIFEST, SIGNATURE).map { name ->
                val member = members[name] ?: throw MalformedException("it has no $name")
                demand(member.size <= MAX_MANIFEST_BYTES) { "$name is over 16 MiB" }
                member.read().toByteArray()
            }
            val manifest = within(MANIFEST) {
                decodeJson<Manifest>(signers.verified(text.decodeToString(), text, signature, FORMAT_VERSION))
            }
            val others = members - MANIFEST - SIGNATURE
            val stray = (others.keys - manifest.files.keys) + (manifest.files.keys - others.keys - WEIGHTS - FROZEN)
            demand(stray.isEmpty()) { "its files differ from its manifest in '${stray.first().take(80)}'" }
            for ((name, member) in others) {
                demand(member.sha256() == manifest.files[name]) { "${name.take(80)} does not match its hash" }
            }
            Bundle(file, manifest, text.sha256(), others)
        }
    }
}

/** Runs [block], and names the [place] in any fault that it finds. */
internal inline fun <T> within(place: String, block: () -> T): T = try {
    block()
} catch (error: MalformedException) {
    throw MalformedException("in $place, ${error.message}", error.isUnknown)
}
