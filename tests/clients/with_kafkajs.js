// The commands of README.md, with kafkajs.
'use strict'

const { text } = require('node:stream/consumers')
const { AssignerProtocol, Kafka, PartitionAssigners, logLevel } = require('kafkajs')

const [command, name, ...rest] = process.argv.slice(2)
const settings = Object.fromEntries(rest.map(setting => setting.split('=')))
const kafka = new Kafka({
  brokers: [settings['bootstrap.servers']],
  clientId: settings['client.id'],
  logLevel: logLevel.WARN,
  logCreator: () => entry => console.error(entry.log),
})

const say = (...words) => console.log(words.join(' '))

const names = indexesByTopic =>
  Object.entries(indexesByTopic).flatMap(([topic, indexes]) => indexes.map(it => `${topic}:${it}`))

// Under the name that the other clients know it by, so that they can share a group.
const roundRobin = context => ({ ...PartitionAssigners.roundRobin(context), name: 'roundrobin' })

async function consume(topic) {
  const consumer = kafka.consumer({
    groupId: settings['group.id'],
    sessionTimeout: Number(settings['session.timeout.ms']),
    heartbeatInterval: Number(settings['heartbeat.interval.ms']),
    metadataMaxAge: Number(settings['metadata.max.age.ms']),
    maxWaitTimeInMs: Number(settings['fetch.max.wait.ms']),
    partitionAssigners: [roundRobin],
  })
  let owned = []
  consumer.on(consumer.events.GROUP_JOIN, ({ payload }) => {
    say('revoked', ...owned)
    owned = names(payload.memberAssignment)
    say('assigned', ...owned)
  })
  // After a broker's restart, kafkajs may leave a connection open that would keep Node.js running.
  process.once('SIGTERM', () => consumer.disconnect().then(() => process.exit()))
  await consumer.connect()
  await consumer.subscribe({
    topics: [topic.startsWith('^') ? new RegExp(topic) : topic],
    fromBeginning: settings['auto.offset.reset'] === 'earliest',
  })
  await consumer.run({
    eachMessage: async ({ topic, partition, message: { offset, key, value } }) =>
      say('record', `${topic}:${partition}`, offset, key, value ?? 'NULL'),
  })
}

async function produce(topic) {
  const lines = (await text(process.stdin)).trim().split('\n')
  const messages = lines.map(line => line.split(' ')).map(([key, value]) => ({ key, value }))
  await using(kafka.producer(), producer => producer.send({ topic, messages }))
}

const inspect = groupId =>
  using(kafka.admin(), async admin => {
    for (const listed of (await admin.listGroups()).groups) say('group', listed.groupId)
    const [described] = (await admin.describeGroups([groupId])).groups
    say('state', described.state)
    for (const { clientId, memberAssignment } of described.members) {
      const { assignment } = AssignerProtocol.MemberAssignment.decode(memberAssignment)
      say('member', clientId, ...names(assignment))
    }
    for (const { topic, partitions } of await admin.fetchOffsets({ groupId })) {
      for (const { partition, offset } of partitions) say('offset', `${topic}:${partition}`, offset)
    }
  })

const remove = groupId => using(kafka.admin(), admin => admin.deleteGroups([groupId]))

async function using(client, work) {
  await client.connect()
  await work(client)
  await client.disconnect()
}

const commands = { consume, produce, inspect, delete: remove }
commands[command](name)
