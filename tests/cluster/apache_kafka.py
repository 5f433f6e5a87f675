"""Apache Kafka as one process, with the controls that the mock has."""

import contextlib
import subprocess

from confluent_kafka import TopicPartition, admin

from tests.cluster.programs import java
from tests.services.kafka import Cluster
from tests.services.servers import free_port, serving, wait_until

USER, PASSWORD = "reader", "hunter2"
_SETTINGS = """
process.roles=broker,controller
node.id=1
controller.quorum.voters=1@127.0.0.1:{control}
controller.listener.names=CONTROL
inter.broker.listener.name=OPEN
listeners=OPEN://127.0.0.1:{open},LOGIN://127.0.0.1:{login},CONTROL://127.0.0.1:{control}
listener.security.protocol.map=OPEN:PLAINTEXT,LOGIN:SASL_PLAINTEXT,CONTROL:PLAINTEXT
sasl.enabled.mechanisms=PLAIN,SCRAM-SHA-256,SCRAM-SHA-512
listener.name.login.plain.sasl.jaas.config={plain} required user_{user}="{password}";
listener.name.login.scram-sha-256.sasl.jaas.config={scram} required;
listener.name.login.scram-sha-512.sasl.jaas.config={scram} required;
log.dirs={folder}/log
log.retention.ms=-1
log.retention.check.interval.ms=200
log.initial.task.delay.ms=0
log.cleaner.backoff.ms=200
num.partitions=4
offsets.topic.replication.factor=1
offsets.topic.num.partitions=1
transaction.state.log.replication.factor=1
transaction.state.log.min.isr=1
transaction.state.log.num.partitions=1
broker.heartbeat.interval.ms=500
broker.session.timeout.ms=4000
"""


class Broker(Cluster):
    def __init__(self, folder):
        self._ports = {name: free_port() for name in ("open", "login", "control")}
        self.brokers, self.with_login = (f"127.0.0.1:{self._ports[n]}" for n in ("open", "login"))
        security = "org.apache.kafka.common.security"
        settings = _SETTINGS.format(
            plain=f"{security}.plain.PlainLoginModule",
            scram=f"{security}.scram.ScramLoginModule",
            folder=folder,
            user=USER,
            password=PASSWORD,
            **self._ports,
        )
        self._file, self._producer = folder / "server.properties", None
        self._file.write_text(settings)
        self._running = contextlib.ExitStack()
        users = [f"--add-scram=SCRAM-SHA-{n}=[name={USER},password={PASSWORD}]" for n in (256, 512)]
        arguments = ["format", "-c", self._file, "-t", "shardmill-tests-kafkaA", *users]
        subprocess.run(java("kafka", "kafka.tools.StorageTool", *arguments), check=True)

    def start(self):
        command = java("kafka", "kafka.Kafka", self._file)
        self.process = self._running.enter_context(serving(command, self._ports["open"]))
        self.admin = admin.AdminClient({"bootstrap.servers": self.brokers, "log_level": 0})
        wait_until(lambda: self.admin.list_topics(timeout=60).brokers)

    def stop(self):
        self.admin = self._producer = None
        self._running.close()

    def create(self, topic="events", partitions=1, **config):
        _done(self.admin.create_topics([admin.NewTopic(topic, partitions, config=config)]))
        wait_until(lambda: topic in self.admin.list_topics(timeout=30).topics)

    def add_partitions(self, total, topic="events"):
        _done(self.admin.create_partitions([admin.NewPartitions(topic, total)]))
        self._producer = None
        wait_until(lambda: len(self.admin.list_topics(topic, 30).topics[topic].partitions) == total)

    def delete(self, topic="events"):
        _done(self.admin.delete_topics([topic]))
        self._producer = None
        wait_until(lambda: topic not in self.admin.list_topics(timeout=30).topics)

    def clear(self):
        for topic in self.admin.list_topics(timeout=30).topics:
            if not topic.startswith("__"):
                self.delete(topic)

    def first_offset(self, topic="events"):
        asked = {TopicPartition(topic, 0): admin.OffsetSpec.earliest()}
        return _done(self.admin.list_offsets(asked))[0].offset

    def configure(self, settings, topic="events"):
        setting = admin.AlterConfigOpType.SET
        entries = [
            admin.ConfigEntry(*each, incremental_operation=setting) for each in settings.items()
        ]
        resource = admin.ConfigResource("topic", topic, incremental_configs=entries)
        _done(self.admin.incremental_alter_configs([resource]))


def _done(futures):
    return [each.result(60) for each in futures.values()]


@contextlib.contextmanager
def broker_in(folder):
    broker = Broker(folder)
    try:
        broker.start()
        yield broker
    finally:
        broker.stop()
