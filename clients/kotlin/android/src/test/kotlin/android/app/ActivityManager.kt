package android.app

class ActivityManager {
    /** `Activity` names this, so the sample would not compile without it. */
    class TaskDescription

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
