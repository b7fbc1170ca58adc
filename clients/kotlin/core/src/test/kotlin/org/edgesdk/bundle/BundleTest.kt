package org.edgesdk.bundle

import org.edgesdk.BundleException
import org.edgesdk.engine.FrozenTensors
import org.edgesdk.testing.bundleAt
import org.edgesdk.testing.bundleOf
import org.edgesdk.testing.fileOf
import org.edgesdk.testing.filesOf
import org.edgesdk.testing.flag
import org.edgesdk.testing.obj
import org.edgesdk.testing.startingWeights
import org.edgesdk.testing.text
import org.edgesdk.testing.vectorFile
import org.edgesdk.testing.vectorSigners
import org.edgesdk.testing.vectors
import org.edgesdk.testing.zipOf
import org.edgesdk.util.decodeJson
import org.edgesdk.util.toByteArray
import org.junit.jupiter.api.TestFactory
import java.io.File
import kotlin.random.Random
import kotlin.test.Test
import kotlin.test.assertContains
import kotlin.test.assertContentEquals
import kotlin.test.assertEquals
import kotlin.test.assertFailsWith
import kotlin.test.assertTrue

class BundleTest {
    @TestFactory
    fun `a bundle with one fault is refused`() = vectors("bundles", "invalid") { case ->
        assertFailsWith<BundleException> { Bundle.open(vectorFile(case.text("file")), Signers(case.text("signer"))) }
    }

    @TestFactory
    fun `format 1 is refused by its format`() = vectors("bundles", "migrated") { case ->
        assertContains(assertFailsWith<BundleException> { bundleAt(case.text("file")) }.message!!, "format 1")
    }

    @TestFactory
    fun `a history of keys decides what opens`() = vectors("keys", "valid") { case ->
        val signers = decodeJson<KeyHistory>(case.obj("history")).signers(case.text("population"), case.text("pinned"))
        val refusal = runCatching { Bundle.open(vectorFile(case.text("file")), signers) }.exceptionOrNull()
        assertEquals(if (case.flag("opens")) null else BundleException::class, refusal?.let { it::class })
    }

    @Test
    fun `an unknown key asks for a newer release`() {
        val error = assertFailsWith<BundleException> { bundleOf("linear", """{"later": 1}""") }
        assertContains(error.message!!, "newer release: in manifest.json, it has the unknown key 'later'")
    }

    @Test
    fun `a lean bundle takes only the files that it signed`() {
        val files = filesOf("normed")
        val lean = Bundle.open(zipOf(files - Bundle.WEIGHTS - Bundle.FROZEN), vectorSigners)
        assertEquals(setOf(Bundle.WEIGHTS, Bundle.FROZEN), lean.lacking.keys)
        assertFailsWith<BundleException> { FrozenTensors(lean) }
        assertFailsWith<BundleException> { lean.attach(Bundle.FROZEN, fileOf(files.getValue(Bundle.WEIGHTS))) }

        for (name in lean.lacking.keys) lean.attach(name, fileOf(files.getValue(name)))
        val whole = bundleAt("bundles/normed.edge")
        assertEquals(emptyMap(), lean.lacking)
        assertEquals(whole.startingWeights, lean.startingWeights)
        val (ours, theirs) = listOf(lean, whole).map(::FrozenTensors)
        for (name in theirs.places.keys) {
            val first = ours[name]
            ours.release()
            assertTrue(ours[name] !== first && ours[name] == theirs[name] && ours[name].buffer.isReadOnly)
        }
    }

    @Test
    fun `a missing file is a typed error`() {
        assertFailsWith<BundleException> { Bundle.open(File("no such bundle"), vectorSigners) }
    }

    @Test
    fun `damage is a typed error, unless no file has changed`() {
        val whole = vectorFile("bundles/linear.edge").readBytes()
        val files = filesOf("linear")
        val random = Random(17)
        val file = fileOf(whole)
        val directory = whole.size - 800..<whole.size step 3
        val cuts = List(100) { whole.copyOf(if (it < 40) whole.size - 1 - it else random.nextInt(whole.size)) }
        val flips = (directory + List(150) { random.nextInt(whole.size) }).map { at ->
            whole.copyOf().also { it[at] = (it[at].toInt() xor random.nextInt(1, 256)).toByte() }
        }
        for (damaged in cuts + flips + listOf(ByteArray(0))) {
            file.apply { delete() }.writeBytes(damaged)
            val bundle = try {
                Bundle.open(file, vectorSigners)
            } catch (_: BundleException) {
                continue
            }
            assertEquals(whole.size, damaged.size)
            for (name in bundle.manifest.files.keys) assertContentEquals(files[name], bundle.read(name).toByteArray())
        }
    }
}
