package org.edgesdk.pipeline

import kotlinx.serialization.json.jsonPrimitive
import org.edgesdk.Tensor
import org.edgesdk.data.Dataset
import org.edgesdk.data.describeCell
import org.edgesdk.privacy.Guarantee
import org.edgesdk.privacy.PrivateScores
import org.edgesdk.testing.assertClose
import org.edgesdk.testing.double
import org.edgesdk.testing.int
import org.edgesdk.testing.list
import org.edgesdk.testing.tensor
import org.edgesdk.testing.tensors
import org.edgesdk.testing.vectors
import org.edgesdk.util.decodeJson
import org.junit.jupiter.api.TestFactory
import kotlin.test.assertEquals

class TallyTest {
    @TestFactory
    fun `cells are described alike`() = vectors("analytics", "cells") { case ->
        val cells = case.list("cells").map { it.jsonPrimitive.run { if (isString) content else content.toDouble() } }
        val expected = case.tensor("expected")
        val described = cells.flatMap { describeCell(it, expected.shape.last() - 3) }.map(Double::toFloat)
        assertEquals(expected.toFloatArray().toList(), described)
    }

    @TestFactory
    fun `questions get the same counts`() = vectors("analytics", "tallies") { case ->
        val cells = case.tensor("cells")
        val records = Dataset(cells.shape.first(), mapOf("cells" to Dataset.Column.of(cells)), emptyMap())
        val counts = decodeJson<Tally>(case.getValue("args")).count(records)
        assertClose(mapOf("counts" to case.tensor("counts")), mapOf("counts" to counts), 1e-6)
    }

    @TestFactory
    fun `totals become the same scores`() = vectors("analytics", "scores") { case ->
        val terms = decodeJson<PrivateScores>(case.getValue("terms"))
        val vector = terms.vector(case.tensors("totals"), case.int("examples")).map(Double::toFloat)
        assertClose(mapOf("scores" to case.tensor("vector")), mapOf("scores" to Tensor.of(vector.toFloatArray())), 1e-6)
    }

    @TestFactory
    fun `scores under DP-SGD get the same noise`() = vectors("analytics", "score_noise") { case ->
        val guarantee = Guarantee.DpSgd(
            1.0,
            case.double("noise_multiplier"),
            1e-6,
            1,
            case.double("sample_rate"),
            case.int("steps"),
        )
        assertEquals(1.0, guarantee.scoreNoise / case.double("noise"), 1e-6)
    }
}
