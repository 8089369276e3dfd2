# Apache Kafka for the capture's tests, and parquet-java to read our files: a Java runtime, and Maven to fetch the jars.
if ! command -v java >/dev/null || ! command -v mvn >/dev/null; then
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -qq --yes default-jre-headless maven
fi
python3 scripts/jars.py kafka >/dev/null
python3 scripts/jars.py parquet >/dev/null
