package liftmq.bench;

/** What a driver measures. Its constructor only reads options, so bad ones fail before any I/O. */
interface Work {
    void start() throws Exception;

    Round round(double seconds) throws Exception;
}
