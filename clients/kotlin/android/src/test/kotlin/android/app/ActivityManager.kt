package android.app

class ActivityManager {
    class MemoryInfo {
        @JvmField
        var availMem = 0L

        @JvmField
        var threshold = 0L
    }

    fun getMemoryInfo(info: MemoryInfo) {
        info.availMem = 900_000_000
        info.threshold = 200_000_000
    }
}
